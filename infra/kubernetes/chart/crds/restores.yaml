apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: restores.ranksnap.io
spec:
  group: ranksnap.io
  scope: Namespaced
  names: {kind: Restore, plural: restores, singular: restore, categories: [ranksnap]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Job, type: string, jsonPath: .spec.job}
        - {name: As, type: string, jsonPath: .spec.as}
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: Step, type: string, jsonPath: .status.step}
        - {name: Checkpoint, type: string, jsonPath: .status.checkpoint}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Operation, type: string, jsonPath: .status.operation, priority: 1}
        - {name: Message, type: string, jsonPath: '.status.conditions[?(@.type=="Complete")].message', priority: 1}
      schema:
        openAPIV3Schema:
          description: Restores a job of this namespace, once.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [job]
              x-kubernetes-validations:
                - {rule: self == oldSelf, message: "a Restore is one operation and cannot change; make another"}
                - rule: has(self.__as__) || !(has(self.ports) || has(self.share))
                  message: ports and share are for a replica; give its name in `as`
              properties:
                job:
                  description: The value of the pods' label ranksnap.io/job. ranksnap knows the job as NAMESPACE.JOB.
                  type: string
                  pattern: "^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$"
                checkpoint:
                  description: A Checkpoint's status.checkpoint. By default, the job's newest.
                  type: string
                  pattern: "^op-[0-9a-f]{16}$"
                nodeMap:
                  description: The new node of each that is to change.
                  type: object
                  maxProperties: 4096
                  additionalProperties: {type: string, maxLength: 128}
                gpuMap:
                  description: The new GPU of each that is to change, by UUID.
                  type: object
                  maxProperties: 4096
                  additionalProperties: {type: string, maxLength: 128}
                as:
                  description: Start a replica under this name, beside the job. ranksnap knows it as NAMESPACE.AS.
                  type: string
                  pattern: "^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$"
                ports:
                  description: The replica's port on its nodes, for each of the job's that is to change.
                  type: object
                  maxProperties: 256
                  additionalProperties: {type: integer, minimum: 1, maximum: 65535}
                share:
                  description: Files and folders that the replica writes in common with the job.
                  type: array
                  maxItems: 256
                  items: {type: string, maxLength: 4096, pattern: "^/"}
            status:
              type: object
              properties:
                phase: {type: string, enum: [Pending, Running, Succeeded, Refused, RolledBack, Failed]}
                operation: {type: string, description: The id to give to `ranksnap show` or `ranksnap cancel`.}
                dryRun: {type: boolean, description: It only checked. Nothing was restored.}
                checkpoint: {type: string, description: The checkpoint that was made or restored.}
                rehearsed: {type: boolean, description: Whether every image was restored on trial.}
                step: {type: string, description: The newest step that has ended.}
                pauseSeconds: {type: number}
                storedBytes: {type: integer, format: int64}
                bandwidth: {type: string, description: "comparable, degraded or unmeasured."}
                warnings: {type: array, items: {type: string}}
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, reason, message, lastTransitionTime]
                    properties:
                      type: {type: string}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      reason: {type: string}
                      message: {type: string}
                      lastTransitionTime: {type: string, format: date-time}
                      observedGeneration: {type: integer, format: int64}

apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: checkpoints.ranksnap.io
spec:
  group: ranksnap.io
  scope: Namespaced
  names: {kind: Checkpoint, plural: checkpoints, singular: checkpoint, categories: [ranksnap]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Job, type: string, jsonPath: .spec.job}
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: Step, type: string, jsonPath: .status.step}
        - {name: Checkpoint, type: string, jsonPath: .status.checkpoint}
        - {name: Pause, type: number, jsonPath: .status.pauseSeconds, description: In seconds.}
        - {name: Dry run, type: boolean, jsonPath: .spec.dryRun}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Operation, type: string, jsonPath: .status.operation, priority: 1}
        - {name: Message, type: string, jsonPath: '.status.conditions[?(@.type=="Complete")].message', priority: 1}
      schema:
        openAPIV3Schema:
          description: Takes one checkpoint of a job of this namespace.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [job]
              x-kubernetes-validations:
                - {rule: self == oldSelf, message: "a Checkpoint is one operation and cannot change; make another"}
              properties:
                job:
                  description: The value of the pods' label ranksnap.io/job. ranksnap knows the job as NAMESPACE.JOB.
                  type: string
                  pattern: "^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$"
                stop: {type: boolean, description: End the job once it is saved.}
                dryRun: {type: boolean, description: Only check that the job could be saved.}
                maxPauseSeconds:
                  description: Roll back if the job would be paused for longer.
                  type: number
                  minimum: 0
                  exclusiveMinimum: true
                  maximum: 86400
            status:
              type: object
              properties:
                phase: {type: string, enum: [Pending, Running, Succeeded, Refused, RolledBack, Failed]}
                operation: {type: string, description: The id to give to `ranksnap show` or `ranksnap cancel`.}
                dryRun: {type: boolean, description: It only checked. Nothing was saved.}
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

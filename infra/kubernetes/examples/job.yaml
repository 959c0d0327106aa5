# Two pods that save themselves when they are preempted, drained or suspended, and go on where they
# stopped when Kubernetes starts them again. Needs the chart's webhook.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # The new pod of an index starts only once the old one has finished saving.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      # 75 means checkpointed and stopped, which does not count as a failure.
      - action: Ignore
        onExitCodes: {containerName: train, operator: In, values: [75]}
  template:
    metadata:
      labels:
        ranksnap.io/job: train
      annotations:
        ranksnap.io/nodes: "2"
        ranksnap.io/restore: "true"
        ranksnap.io/checkpoint-on: TERM
        # How long a pod waits for the others to be scheduled.
        ranksnap.io/wait: 1h
    spec:
      restartPolicy: Never
      # The checkpoint and its upload must fit in this. The default is 30.
      terminationGracePeriodSeconds: 600
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      subdomain: train
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {ranksnap.io/job: train}
      containers:
        - name: train
          image: training:latest
          command: [torchrun]
          args:
            - --nnodes=2
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=train-0.train
            - train.py
          securityContext:
            appArmorProfile: {type: Unconfined}
            capabilities: {add: [IPC_LOCK]}
          resources:
            limits: {nvidia.com/gpu: 1}

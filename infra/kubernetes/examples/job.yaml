# Two pods that save themselves when they are drained, preempted or suspended, and go on where they
# stopped when Kubernetes starts them again. Needs the chart's webhook.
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
      subdomain: train
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {ranksnap.io/job: train}
      containers:
        - name: train
          image: python:3
          command: [python3, -u, /program/train.py]
          securityContext:
            appArmorProfile: {type: Unconfined}
          volumeMounts:
            - {name: program, mountPath: /program}
      volumes:
        - {name: program, configMap: {name: train}}
---
# It gives the pods the names train-0.train and train-1.train.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: train}
---
# In place of your training: pod 0 counts, pod 1 squares each number, and both add the squares up.
# They end when you make the file /tmp/enough in pod 0.
apiVersion: v1
kind: ConfigMap
metadata:
  name: train
data:
  train.py: |
    import os, socket, time

    steps = total = 0
    if os.environ["JOB_COMPLETION_INDEX"] == "0":
        with socket.create_server(("", 29500)) as door:
            peer = door.accept()[0]
        answers = peer.makefile()
        print("started")
        while not os.path.exists("/tmp/enough"):
            steps += 1
            peer.sendall(b"%d\n" % steps)
            total += int(answers.readline())
            if steps % 20 == 0:
                print("step", steps)
            time.sleep(0.05)
        peer.shutdown(socket.SHUT_WR)
    else:
        while True:
            try:
                peer = socket.create_connection(("train-0.train", 29500))
                break
            except OSError:
                time.sleep(1)
        print("started")
        for line in peer.makefile():
            steps += 1
            total += int(line) ** 2
            peer.sendall(b"%d\n" % int(line) ** 2)
    print(f"the first {steps} squares add up to {total}")

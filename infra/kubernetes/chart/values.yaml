# Built from infra/image/Containerfile. The tag is by default the chart's appVersion.
image:
  repository: ranksnap
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

temporal:
  # HOST:PORT. Agents look it up as their nodes do, so the cluster's own DNS names do not work.
  address: ""
  namespace: default
  # For mTLS: a Secret with tls.crt, tls.key and ca.crt.
  tlsSecret: ""

# Such as s3://bucket/prefix, or a folder that every node has mounted at that path, such as /shared/ranksnap.
store: ""

# To encrypt the store: a Secret whose entry `keys` is a file that `ranksnap keys add` has made.
encryptionSecret: ""

# More variables for the servers and the agents, such as AWS_REGION or RANKSNAP_LEASE_SECONDS.
env: {}

# Where the servers, the controller, the webhook and the migration may run.
nodeSelector: {}
tolerations: []

# The names of Secrets that you make. Their keys are variables.
secrets:
  # RANKSNAP_DATABASE; RANKSNAP_TOKEN, which is the first admin's; and RANKSNAP_RECOVERY_KEY.
  server: ranksnap-server
  # RANKSNAP_TOKEN, an operator's.
  controller: ranksnap-controller
  # For the servers and the agents, if it exists: the store's keys, and Temporal's API key.
  shared: ranksnap-shared

server:
  replicas: 2
  # For HTTPS: a Secret with tls.crt, tls.key and ca.crt, for the name RELEASE-server.NAMESPACE.svc.
  tlsSecret: ""
  resources:
    requests: {cpu: 250m, memory: 512Mi}

agent:
  # On each node, for ranksnap's programs and for jobs' logs and images.
  folder: /var/lib/ranksnap
  # How often each node removes the earlier releases that nothing uses any more.
  sweepSeconds: 300
  # The most that a node keeps there of what it has fetched for replicas. With 0 it keeps nothing.
  cacheGiB: 256
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

controller:
  enabled: true
  # Whether those with the role edit in a namespace may make Checkpoints and Restores there.
  aggregateRoles: true
  # How long a warm start's checkpoint is kept after a rollout has replaced it, in case that is undone.
  keepOutdated: 10m
  resources:
    requests: {cpu: 50m, memory: 128Mi}

webhook:
  enabled: false
  replicas: 2
  resources:
    requests: {cpu: 50m, memory: 128Mi}

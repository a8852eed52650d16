# docs/kubernetes.md has examples. The settings up to `daemon` are shared by the daemon, the Job and the CronJob.

image:
  # No image is published: build the Dockerfile and push it to a registry of yours.
  repository: redoubt
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Replaces the release's name at the start of every resource's name.
fullnameOverride: ""

# Makes errors of the warnings that an install prints. `helm template` shows them only this way.
failOnWarnings: false

serviceAccount:
  create: true
  name: ""
  # For a cloud role, such as eks.amazonaws.com/role-arn or iam.gke.io/gcp-service-account.
  annotations: {}

# The memory quota is three quarters of what limits.memory leaves after 64 MiB.
resources:
  requests:
    cpu: 500m
  limits:
    memory: 2Gi

scratch:
  # Any volume source, such as `ephemeral` or `persistentVolumeClaim`; an emptyDir if empty.
  volume: {}

# Existing Secrets, each mounted at /secrets/NAME.
secretMounts: []
env: []
envFrom: []
# For a log on a volume, say.
extraVolumes: []
extraVolumeMounts: []

podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
# Keep it above the daemon's drain_deadline.
terminationGracePeriodSeconds: 30

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

daemon:
  enabled: true
  # Anything from docs/settings.md but the addresses, data_dir, scratch_dir, store and replica_name. It goes into a
  # ConfigMap, so give secrets as {file: /secrets/NAME/KEY} or {env: NAME}. The relays under `relays` start with the
  # daemon, and `exchange` lets replicas share one job. `protected` schedules backups and drills:
  #   protected:
  #     shop: {storage: "relay:shop", source: prod, backup_every: 1d, keep: 14d, drill_target: scratch, drill_every: 7d}
  settings: {}
  # More than one need `store`. Each takes over the jobs and relays of one that is lost.
  replicas: 1
  # A job store on MySQL, MariaDB or TiDB, in place of `persistence`. Each is a key of an existing Secret.
  #   url: {secret: NAME, key: KEY}    holds mysql://user:password@host:port/database
  #   key: {secret: NAME, key: KEY}    holds the store_key
  store: {}
  # With more than one replica: how many a drain of nodes may take away at a time, as a number or a percentage.
  disruptionBudget:
    enabled: true
    maxUnavailable: 1
  # With more than one replica: topologySpreadConstraints, to which the chart adds the selector. Unless an entry says
  # otherwise, maxSkew is 1 and whenUnsatisfiable is ScheduleAnyway.
  spread:
    - topologyKey: kubernetes.io/hostname
    - topologyKey: topology.kubernetes.io/zone
  auth:
    # If false, set tls.clientAuth or settings.allow_unauthenticated.
    enabled: true
    # A Secret of bearer tokens. If empty, the chart makes one with random tokens and keeps them across upgrades.
    existingSecret: ""
    # The Secret's keys for each role. The CronJob uses the first operator, and the ServiceMonitor the first viewer.
    operators: [operator]
    viewers: [viewer]
  tls:
    # A Secret with tls.crt and tls.key; no TLS if empty.
    existingSecret: ""
    # The key of the CA in that Secret; "" if the certificate is publicly trusted.
    caKey: ca.crt
    # Admits only clients with a certificate from that CA.
    clientAuth: false
  # The job store, unless `store` is set. If not enabled, jobs are forgotten with the pod.
  persistence:
    enabled: true
    existingClaim: ""
    size: 1Gi
    storageClass: ""
  # A volume for the relays' binlogs, so that they cannot fill the job store's. settings.relays needs it.
  # With more than one replica, each pod has its own, which goes with the pod.
  relayPersistence:
    enabled: false
    existingClaim: ""
    size: 100Gi
    storageClass: ""
  service:
    type: ClusterIP
    port: 7420
    annotations: {}

# One recovery with `redoubt apply`, which needs no daemon. It starts as soon as the release is installed.
job:
  enabled: false
  # Both are required: a URI, or a Secret's key for one that holds a credential.
  #   storage: s3://bucket/prefix
  #   sinkUri: {secret: NAME, key: KEY}
  # Further flags, such as [--verify].
  args: []
  # Taken as 0 while args has --no-ledger, or overrides sealed, stale-ledger, rebuilt or ddl-pending.
  backoffLimit: 10

# Scheduled dry runs.
cronJob:
  enabled: false
  schedule: "0 3 * * *"
  timeZone: Etc/UTC
  suspend: false
  # Either names from daemon.settings, and the daemon does the work:
  #   storage: prod-redo
  #   target: dr
  # or `storage` and `sinkUri` as for the Job, and the pod does it.
  args: []
  backoffLimit: 2
  # A pod that runs longer is stopped, so that it cannot hold up the later ones for ever. A daemon's dry run goes on.
  activeDeadlineSeconds: 21600
  # A Secret with the tls.crt and tls.key to show to a daemon that has tls.clientAuth.
  clientTlsSecret: ""

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
  # Merged over the CA and server name that follow from daemon.tls; give cert and keySecret here for clientAuth.
  tlsConfig: {}

networkPolicy:
  enabled: false
  # Who may reach the API besides the release's own pods; by default, the same namespace.
  from:
    - podSelector: {}
  # Egress rules for storages, targets, relays' sources and archives, a shared job store, the exchange, and DNS.
  # Egress is unrestricted if empty.
  egress: []

# docs/kubernetes.md explains these values, and values.schema.json checks them.

# As given to `make images push`.
image:
  registry: registry.example.com
  tag: dev
imagePullSecrets: [] # such as [{name: my-registry}]
serviceAccountName: "" # an existing one, such as one that may read a bucket

# Each model has a target, perhaps a drafter, and perhaps a candidate to replace that drafter.
models:
  - name: qwen3-8b # in the names of its Kubernetes objects
    # servedName: chat       what requests call it; by default, the target's model
    target:
      model: Qwen/Qwen3-8B
      # revision: COMMIT     pin one, so that every replica has the same weights
      # device: cuda         or cpu
      # replicas: 1
      # cache: 0.8           a share of the free memory, or a size such as 20GiB
      # hostCache: 8GiB      for evicted pages, within the pod's memory; by default, a quarter of what a GPU's pod has free
      # diskCache: {}        a size, and perhaps a volume and ttlSeconds; its files reveal what users wrote
      # gpus: 1              in each pod
      # nodes: 1             pods in each replica; more than one needs LeaderWorkerSet and modelCache
      # rollout: surge       or replace, which stops the old pod first
      # weights: {}          s3, volume or image, in place of the hub
      # flags: {max-context: 32768}
      # Also env, resources, nodeSelector, tolerations, affinity, podAnnotations, priorityClassName and runtimeClassName.
    drafter:
      # By default it is the drafter that `draftlane serve` would choose. For this target, that is Qwen/Qwen3-0.6B.
      kind: auto # or mtp or suffix; or leave it out, and name a model
      # model: Qwen/Qwen3-1.7B
      # head: true           if the model is a head, which may need the target's embedding
      # It takes the target's other settings too, apart from gpus, nodes and those two caches.
      # Its device is the target's by default.
    # candidate:
    #   model: Qwen/Qwen3-1.7B
    #   share: 0.25          of the lanes, until the verdict
    # learner:               trains the drafter, if that is a head or an MTP layer, on the traffic that opts in
    #   enabled: true
    #   storage: 50Gi        of a new claim for its versions; or give the source of a volume, as `volume`
    #   It also takes device, cache, flags, env, resources and the settings for placement.
    # adapters:
    #   modules: {sql: team/sql-lora}   by name, each from the hub or from a folder under mountPath
    #   volume: {}           the source of a volume, from which the admin key may load more
    #   mountPath: /adapters
    # newWeights:
    #   volume: {}           the source of a volume, from which the admin key may update the weights
    #   mountPath: /outputs  as the trainer has it

# What each service gets on each device, unless its own settings say otherwise.
defaults:
  cuda:
    target:
      cache: 0.8
      resources:
        requests: {cpu: "2", memory: 24Gi, ephemeral-storage: 24Gi}
        limits: {memory: 24Gi}
    drafter:
      cache: 0.8
      resources:
        requests: {cpu: "2", memory: 8Gi, ephemeral-storage: 4Gi}
        limits: {memory: 8Gi}
    learner:
      cache: 0.1
      resources:
        requests: {cpu: "2", memory: 24Gi, ephemeral-storage: 16Gi}
        limits: {memory: 24Gi}
  # For SmolLM2-1.7B and 135M. The CPU limit sets the number of threads.
  cpu:
    target:
      cache: 3GiB
      resources:
        requests: {cpu: "2", memory: 8Gi, ephemeral-storage: 8Gi}
        limits: {cpu: "2", memory: 8Gi}
    drafter:
      cache: 512MiB
      resources:
        requests: {cpu: "2", memory: 2Gi, ephemeral-storage: 4Gi}
        limits: {cpu: "2", memory: 2Gi}
    learner:
      cache: 256MiB
      resources:
        requests: {cpu: "2", memory: 6Gi, ephemeral-storage: 8Gi}
        limits: {cpu: "2", memory: 6Gi}

# It also takes replicas, env and the settings for placement, as a target does.
gateway:
  flags: {} # of `draftlane serve`, such as {share-prefixes: key}
  resources:
    requests: {cpu: "1", memory: 512Mi}
    limits: {memory: 1Gi}

# An existing Secret, and which of its entries hold what. Without one, any pod in the cluster may use the API.
keys:
  secret: ""
  apiKey: api-key # `helm test` and the load test use this one
  apiKeys: "" # NAME=KEY lines
  policies: "" # key policies, in TOML
  adminKey: ""

# An existing Secret whose entry `token` is a token for the hub.
hubSecret: ""

# Copies weights from S3.
rcloneImage: docker.io/rclone/rclone:1.71

# Seconds for a rollout to make progress, which include a download.
progressDeadlineSeconds: 2100

# Seconds that an old target stays after its replacement is ready. Gateways must find the new one in DNS, and time it.
handoverSeconds: 45

networkPolicy:
  enabled: true
  monitoringNamespace: monitoring # may reach the services' metrics
  apiFrom: [] # the peers that may reach the gateway; by default, all

# Both of these need keys.secret, and expose only the API.
ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}
httpRoute:
  enabled: false
  parentRefs: []
  hostnames: []

# Gives each target pod its own gateway, and each model an InferencePool. Each model then needs an endpointPicker.
inferencePool:
  enabled: false

# One volume for all pods' downloads. Without it, each pod downloads into its own.
modelCache:
  enabled: false
  existingClaim: ""
  size: 100Gi
  storageClassName: ""

# Mutual TLS for gRPC. It needs cert-manager, unless you name Secrets that each hold ca.crt, tls.crt and tls.key.
mtls:
  enabled: false
  existingSecrets: {} # target, drafter and gateway

# Needs the Prometheus Operator.
monitoring:
  enabled: false
  labels: {} # by which your Prometheus selects monitors and rules

# For Grafana's dashboard sidecar.
dashboard:
  enabled: false

# Scales each model's targets. Needs KEDA, and a Prometheus that scrapes the gateways.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  prometheus: http://prometheus-operated.monitoring:9090
  waitingPerReplica: 4
  runningPerReplica: 16

# A Job that runs `draftlane bench`, once for each change of these settings. It tests the first model by default.
loadTest:
  enabled: false
  flags:
    streams: 1,4,8,16
    tokens: 128
    max-seconds: 1800
    gate: 0.99

# Renders the names and selectors of k8s/overlays, which have one install and one model in a namespace.
kustomize: false

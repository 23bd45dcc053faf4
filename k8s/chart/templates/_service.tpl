{{/* A target, a drafter, a candidate or a learner. Each of these takes `root`, `model` and `component`. */}}

{{/* Its own settings, over the defaults for its device. */}}
{{- define "draftlane.settings" -}}
{{- $own := get .model .component -}}
{{- $role := eq .component "candidate" | ternary "drafter" .component -}}
{{- if eq $role "learner" -}}
{{- /* It loads the drafter's own head. */ -}}
{{- $own = merge (deepCopy $own) (pick .model.drafter "model" "revision" "weights" "head" "kind" | deepCopy) -}}
{{- end -}}
{{- $usual := eq ($own.kind | default "") "suffix" | ternary "cpu" (.model.target.device | default "cuda") -}}
{{- $device := $own.device | default $usual -}}
{{- $settings := dict "role" $role "device" $device "gpus" 1 "nodes" 1 -}}
{{- $settings = mergeOverwrite $settings (index .root.Values.defaults $device $role | deepCopy) (deepCopy $own) -}}
{{- if not (or $own.model $own.kind) -}}
{{- $_ := set $settings "kind" "auto" -}}
{{- end -}}
{{- if has $settings.kind (list "auto" "mtp") -}}
{{- /* These read the target's own checkpoint. */ -}}
{{- $settings = merge $settings (pick .model.target "model" "revision" "weights" | deepCopy) -}}
{{- end -}}
{{- if eq $device "cuda" -}}
{{- $settings = mergeOverwrite $settings (dict "resources" (dict "limits" (dict "nvidia.com/gpu" $settings.gpus))) -}}
{{- $toleration := dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule" -}}
{{- $_ := set $settings "tolerations" (prepend ($settings.tolerations | default list) $toleration) -}}
{{- end -}}
{{- if and (eq $role "drafter") (not $settings.affinity) -}}
{{- $_ := set $settings "affinity" (include "draftlane.nearTarget" . | fromYaml) -}}
{{- end -}}
{{- toYaml $settings -}}
{{- end -}}

{{- define "draftlane.serviceFlags" -}}
{{- $settings := include "draftlane.settings" . | fromYaml -}}
{{- $isTarget := eq .component "target" -}}
{{- $ranks := mul $settings.gpus $settings.nodes -}}
listen: {{ and $isTarget .root.Values.inferencePool.enabled | ternary "127.0.0.1" "0.0.0.0" }}:50051
health-listen: 0.0.0.0:8081
metrics-listen: 0.0.0.0:9090
device: {{ $settings.device }}
{{ kindIs "string" $settings.cache | ternary "kv-cache-size" "kv-cache-fraction" }}: {{ toJson $settings.cache }}
{{- if eq .component "learner" }}
store: /store
{{- else }}
kind: {{ toJson $settings.kind }}
{{- end }}
model: {{ and $settings.model (include "draftlane.weightsPath" (dict "settings" $settings "mount" "weights")) | toJson }}
revision: {{ toJson $settings.revision }}
{{- if $isTarget }}
{{- /* torchrun kills the ranks 30 s after SIGTERM. */}}
drain-timeout: {{ gt (int $settings.nodes) 1 | ternary 8 120 }}
{{- if or .model.servedName $settings.weights }}
served-model-name: {{ include "draftlane.servedName" .model | toJson }}
{{- end }}
{{- with $settings.hostCache }}
host-cache-size: {{ toJson . }}
{{- end }}
{{- with $settings.diskCache }}
disk-cache: /pages
disk-cache-size: {{ toJson .size }}
disk-cache-ttl: {{ toJson .ttlSeconds }}
{{- end }}
{{- if .model.adapters }}
enable-lora: true
{{- end }}
{{- with .model.newWeights }}
weights-dir: {{ toJson .mountPath }}
{{- end }}
{{- if gt $ranks 1 }}
tensor-parallel-size: {{ $ranks }}
{{- end }}
{{- end }}
{{- if $settings.head }}
target-model: {{ include "draftlane.weightsPath" (dict "settings" .model.target "mount" "target-weights") | toJson }}
target-revision: {{ toJson .model.target.revision }}
{{- end }}
{{- if .root.Values.mtls.enabled }}
{{ include "draftlane.tlsFlags" "/tls" }}
{{- end }}
{{- end -}}

{{/* Its volumes, by name. Each is mounted at its name, apart from shm and new-weights. */}}
{{- define "draftlane.serviceVolumes" -}}
{{- $settings := include "draftlane.settings" . | fromYaml -}}
{{- $cache := .root.Values.modelCache -}}
tmp: {emptyDir: {}}
models:
  {{- if $cache.enabled }}
  persistentVolumeClaim:
    claimName: {{ $cache.existingClaim | default (print (include "draftlane.prefix" .root) "-models") | quote }}
  {{- else }}
  emptyDir: {}
  {{- end }}
{{- with include "draftlane.weightsVolume" ($settings.weights | default dict) }}
weights:
  {{- . | nindent 2 }}
{{- end }}
{{- with and $settings.head (include "draftlane.weightsVolume" (.model.target.weights | default dict)) }}
target-weights:
  {{- . | nindent 2 }}
{{- end }}
{{- with $settings.diskCache }}
pages: {{ .volume | default (dict "emptyDir" dict) | toJson }}
{{- end }}
{{- if eq .component "learner" }}
store: {{ $settings.volume | default (dict "persistentVolumeClaim" (dict "claimName" (include "draftlane.name" .))) | toJson }}
{{- end }}
{{- with and (eq .component "target") .model.newWeights }}
new-weights: {{ toJson .volume }}
{{- end }}
{{- if gt (mul $settings.gpus $settings.nodes) 1 }}
{{- /* For NCCL. A container's own is 64 MiB. */}}
shm: {emptyDir: {medium: Memory, sizeLimit: 8Gi}}
{{- end }}
{{- if .root.Values.mtls.enabled }}
tls:
  {{- include "draftlane.tlsSecret" (dict "root" .root "role" (eq .component "target" | ternary "target" "drafter")) | nindent 2 }}
{{- end }}
{{- end -}}

{{- define "draftlane.serviceContainer" -}}
{{- $settings := include "draftlane.settings" . | fromYaml -}}
{{- $flags := mergeOverwrite (include "draftlane.serviceFlags" . | fromYaml) ($settings.flags | default dict) -}}
{{- $isGroup := gt (int $settings.nodes) 1 -}}
{{- $paths := dict "shm" "/dev/shm" "new-weights" (.model.newWeights).mountPath -}}
image: {{ include "draftlane.image" (dict "root" .root "kind" $settings.device) }}
{{- if $isGroup }}
command:
  - torchrun
  - --nnodes=$(LWS_GROUP_SIZE)
  - --node-rank=$(NODE_RANK)
  - --master-addr=$(LWS_LEADER_ADDRESS)
  - --nproc-per-node=gpu
  - --no-python
  - draftlane
{{- end }}
args: [{{ $settings.role }}]
env:
  {{- include "draftlane.flags" (dict "command" $settings.role "flags" $flags) | indent 2 }}
  {{- include "draftlane.hubToken" .root | nindent 2 }}
  {{- if $isGroup }}
  - name: NODE_RANK
    valueFrom:
      fieldRef: {fieldPath: "metadata.labels['leaderworkerset.sigs.k8s.io/worker-index']"}
  {{- end }}
  {{- range $settings.env }}
  - {{ toJson . }}
  {{- end }}
ports:
  - {name: grpc, containerPort: 50051}
  - {name: health, containerPort: 8081}
  - {name: metrics, containerPort: 9090}
{{- /* A service is live while it downloads and loads, so neither has a time limit. */}}
startupProbe:
  grpc: {port: 8081, service: liveness}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 150
readinessProbe:
  grpc: {port: 8081, service: readiness}
  periodSeconds: 5
  timeoutSeconds: 5
livenessProbe:
  grpc: {port: 8081, service: liveness}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
resources: {{ toJson $settings.resources }}
volumeMounts:
  {{- range $name, $_ := include "draftlane.serviceVolumes" . | fromYaml }}
  - name: {{ $name }}
    mountPath: {{ get $paths $name | default (print "/" $name) }}
    {{- if has $name (list "tls" "weights" "target-weights" "new-weights") }}
    readOnly: true
    {{- end }}
  {{- end }}
{{ include "draftlane.container" .root }}
{{- end -}}

{{/* The init containers that fetch its weights. */}}
{{- define "draftlane.downloads" -}}
{{- $settings := include "draftlane.settings" . | fromYaml -}}
{{- with ($settings.weights).s3 }}
{{ include "draftlane.copyFromS3" (dict "root" $.root "name" "download" "s3" .) }}
{{- end }}
{{- with and $settings.head (.model.target.weights).s3 }}
{{ include "draftlane.copyFromS3" (dict "root" $.root "name" "download-target" "s3" .) }}
{{- end }}
{{- if and (gt (int $settings.nodes) 1) (not $settings.weights) }}
{{ include "draftlane.copyFromHub" (dict "root" .root "settings" $settings) }}
{{- end }}
{{- end -}}

{{- define "draftlane.servicePod" -}}
{{- $settings := include "draftlane.settings" . | fromYaml -}}
{{- $isTarget := eq .component "target" -}}
{{- $hasGateway := and $isTarget .root.Values.inferencePool.enabled -}}
{{- $downloads := include "draftlane.downloads" . -}}
metadata:
  labels: {{ include "draftlane.labels" . }}
  {{- with $settings.podAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- /* A target has its drain, and both have 20 s for their last calls. */}}
  terminationGracePeriodSeconds: {{ $isTarget | ternary 150 30 }}
  {{- include "draftlane.pod" .root | nindent 2 }}
  {{- include "draftlane.placement" $settings | indent 2 }}
  {{- if $hasGateway }}
  initContainers:
    {{- $downloads | indent 4 }}
    {{- /* As a sidecar, the target is stopped only after its gateway has drained. */}}
    - name: target
      restartPolicy: Always
      {{- include "draftlane.serviceContainer" . | nindent 6 }}
  containers:
    - name: draftlane
      {{- include "draftlane.gatewayContainer" (dict "root" .root "models" (list .model)) | nindent 6 }}
  {{- else }}
  {{- with $downloads }}
  initContainers:
    {{- . | indent 4 }}
  {{- end }}
  containers:
    - name: draftlane
      {{- include "draftlane.serviceContainer" . | nindent 6 }}
  {{- end }}
  volumes:
    {{- range $name, $source := include "draftlane.serviceVolumes" . | fromYaml }}
    - name: {{ $name }}
      {{- toYaml $source | nindent 6 }}
    {{- end }}
    {{- if $hasGateway }}
    {{- include "draftlane.gatewayVolumes" (dict "root" .root "models" (list .model)) | indent 4 }}
    {{- end }}
{{- end -}}

{{- define "draftlane.deployment" -}}
{{- $settings := include "draftlane.settings" . | fromYaml -}}
{{- $isTarget := eq .component "target" -}}
{{- $isScaled := and $isTarget .root.Values.autoscaling.enabled -}}
{{- /* Streams go on without a drafter, so by default it needs no spare device. */ -}}
{{- $surges := eq ($settings.rollout | default ($isTarget | ternary "surge" "replace")) "surge" -}}
{{- $replicas := $isScaled | ternary .root.Values.autoscaling.minReplicas ($settings.replicas | default 1) | int -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "draftlane.metadata" . | nindent 2 }}
spec:
  {{- if and (hasKey $settings "replicas") (not $isScaled) }}
  replicas: {{ $settings.replicas }}
  {{- end }}
  selector: {matchLabels: {{ include "draftlane.labels" . }}}
  progressDeadlineSeconds: {{ int .root.Values.progressDeadlineSeconds }}
  strategy:
    {{- if not $surges }}
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    {{- else }}
    {{- /* One of several replicas may go first, so that a cluster with no spare GPU still finishes. */}}
    rollingUpdate: {maxSurge: 1, maxUnavailable: {{ and (gt $replicas 1) (eq $settings.device "cuda") | ternary 1 0 }}}
    {{- end }}
  {{- if and $isTarget $surges }}
  minReadySeconds: {{ int .root.Values.handoverSeconds }}
  {{- end }}
  template:
    {{- include "draftlane.servicePod" . | nindent 4 }}
{{- end -}}

{{/* It is headless, so that a gateway sees each replica. It may be given more labels to select by, as `only`. */}}
{{- define "draftlane.grpcService" -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "draftlane.metadata" . | nindent 2 }}
spec:
  selector: {{ merge (include "draftlane.labels" . | fromJson) (.only | default dict) | toJson }}
  clusterIP: None
  ports:
    - {name: grpc, port: 50051}
{{- end -}}

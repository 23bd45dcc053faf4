{{/* A gateway, in a pod of its own or beside a target. */}}

{{/* Takes the root, and gives the flag for each entry of the Secret of keys. They are files, so a change needs no restart. */}}
{{- define "draftlane.keyFiles" -}}
{{- $keys := .Values.keys -}}
{{- if and $keys.secret (not .Values.kustomize) -}}
{{- $entries := dict "api-key-file" $keys.apiKey "api-keys-file" $keys.apiKeys "key-policies-file" $keys.policies "admin-key-file" $keys.adminKey -}}
{{- range $flag, $entry := $entries }}
{{- if $entry }}
{{ $flag }}: {{ print "/keys/" $entry | toJson }}
{{- end }}
{{- end }}
{{- end -}}
{{- end -}}

{{/* Takes `root`, and the `models` that it serves. */}}
{{- define "draftlane.gatewayFlags" -}}
{{- $isPooled := .root.Values.inferencePool.enabled -}}
{{- $targets := list -}}
{{- $drafters := list -}}
{{- $candidates := list -}}
{{- $shares := list -}}
{{- $learner := "" -}}
{{- $modules := list -}}
{{- $adapterFolders := list -}}
{{- $weightsFolders := list -}}
{{- range $model := .models -}}
{{- $of := dict "root" $.root "model" $model -}}
{{- $for := eq (len $.models) 1 | ternary "" (print (include "draftlane.servedName" $model) "=") -}}
{{- $targets = include "draftlane.address" (merge (dict "component" "target") $of) | append $targets -}}
{{- if $model.drafter -}}
{{- $drafters = include "draftlane.address" (merge (dict "component" "drafter") $of) | print $for | append $drafters -}}
{{- end -}}
{{- /* A gateway beside a target always looks for a candidate, since a change of its flags would restart the target. */ -}}
{{- if or $model.candidate $isPooled -}}
{{- $candidates = include "draftlane.address" (merge (dict "component" "candidate") $of) | print $for | append $candidates -}}
{{- end -}}
{{- if ($model.learner).enabled -}}
{{- $learner = include "draftlane.address" (merge (dict "component" "learner") $of) -}}
{{- end -}}
{{- with ($model.candidate).share -}}
{{- $shares = toJson . | print $for | append $shares -}}
{{- end -}}
{{- range $name, $path := ($model.adapters).modules -}}
{{- $modules = print $name "=" $path | append $modules -}}
{{- end -}}
{{- with ($model.adapters).mountPath -}}
{{- $adapterFolders = append $adapterFolders . -}}
{{- end -}}
{{- with $model.newWeights -}}
{{- $weightsFolders = append $weightsFolders .mountPath -}}
{{- end -}}
{{- end -}}
host: 0.0.0.0
port: 8000
drain-timeout: 120
{{- /* It is long enough for a lone target to be replaced. */}}
patience: 120
target: {{ $isPooled | ternary "localhost:50051" (join " " $targets) | toJson }}
{{ eq (len .models) 1 | ternary "drafter" "model-drafter" }}: {{ join " " $drafters | toJson }}
candidate: {{ join " " $candidates | toJson }}
candidate-share: {{ join " " $shares | toJson }}
learner: {{ toJson $learner }}
lora-modules: {{ join " " $modules | toJson }}
lora-dir: {{ join " " $adapterFolders | toJson }}
weights-dir: {{ join " " $weightsFolders | toJson }}
{{- include "draftlane.keyFiles" .root }}
{{- if .root.Values.mtls.enabled }}
{{ include "draftlane.tlsFlags" "/gateway-tls" }}
{{- end }}
{{- end -}}

{{/* Takes `root`, and the `models` that it serves. */}}
{{- define "draftlane.gatewayContainer" -}}
{{- $settings := .root.Values.gateway -}}
{{- $keys := .root.Values.keys -}}
{{- $keyFiles := include "draftlane.keyFiles" .root | fromYaml -}}
{{- $flags := mergeOverwrite (include "draftlane.gatewayFlags" . | fromYaml) $settings.flags -}}
image: {{ include "draftlane.image" (dict "root" .root "kind" "gateway") }}
args: [serve]
env:
  {{- include "draftlane.flags" (dict "command" "serve" "flags" $flags) | indent 2 }}
  {{- /* For commands that are run in the pod. */}}
  {{- range $command := concat (list "status" "swap-drafter") (empty (get $flags "learner") | ternary list (list "scope")) }}
  {{- include "draftlane.flags" (dict "command" $command "flags" (pick $keyFiles "api-key-file" "admin-key-file")) | indent 2 }}
  {{- end }}
  {{- if .root.Values.kustomize }}
  {{- range $variable, $entry := dict "API_KEY" $keys.apiKey "API_KEYS" $keys.apiKeys "ADMIN_KEY" $keys.adminKey }}
  - name: DRAFTLANE_{{ $variable }}
    valueFrom:
      secretKeyRef: {name: {{ quote $keys.secret }}, key: {{ quote $entry }}, optional: true}
  {{- end }}
  {{- end }}
  {{- if get $flags "lora-modules" }}
  {{- include "draftlane.hubToken" .root | nindent 2 }}
  {{- end }}
  {{- range $settings.env }}
  - {{ toJson . }}
  {{- end }}
ports:
  - {name: http, containerPort: 8000}
{{- /* The port opens once each replica has been timed. */}}
startupProbe:
  httpGet: {port: http, path: /live}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 150
readinessProbe:
  httpGet: {port: http, path: /health}
  periodSeconds: 5
  timeoutSeconds: 5
livenessProbe:
  httpGet: {port: http, path: /live}
  periodSeconds: 10
  timeoutSeconds: 5
lifecycle:
  {{- /* SIGTERM closes the port, so the pod must have left the Service by then. */}}
  preStop:
    sleep: {seconds: 10}
resources: {{ toJson $settings.resources }}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  {{- if $keyFiles }}
  - {name: keys, mountPath: /keys, readOnly: true}
  {{- end }}
  {{- if .root.Values.mtls.enabled }}
  - {name: gateway-tls, mountPath: /gateway-tls, readOnly: true}
  {{- end }}
  {{- range $index, $model := .models }}
  {{- with ($model.adapters).mountPath }}
  - {name: adapters-{{ $index }}, mountPath: {{ toJson . }}, readOnly: true}
  {{- end }}
  {{- end }}
{{ include "draftlane.container" .root }}
{{- end -}}

{{/* Takes `root`, and the `models` that it serves. */}}
{{- define "draftlane.gatewayVolumes" -}}
{{- if include "draftlane.keyFiles" .root }}
- name: keys
  secret: {secretName: {{ quote .root.Values.keys.secret }}, defaultMode: 288} # 0440
{{- end }}
{{- if .root.Values.mtls.enabled }}
- name: gateway-tls
  {{- include "draftlane.tlsSecret" (dict "root" .root "role" "gateway") | nindent 2 }}
{{- end }}
{{- range $index, $model := .models }}
{{- with ($model.adapters).volume }}
- name: adapters-{{ $index }}
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- end -}}

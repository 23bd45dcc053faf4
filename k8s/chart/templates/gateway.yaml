{{- if not .Values.inferencePool.enabled }}
{{- $gateway := dict "root" . "component" "gateway" }}
{{- $settings := deepCopy .Values.gateway }}
{{- if not $settings.affinity }}
{{- $_ := set $settings "affinity" (include "draftlane.nearTarget" $gateway | fromYaml) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "draftlane.metadata" $gateway | nindent 2 }}
spec:
  {{- if hasKey $settings "replicas" }}
  replicas: {{ $settings.replicas }}
  {{- end }}
  selector: {matchLabels: {{ include "draftlane.labels" $gateway }}}
  {{- /* It is not ready until a target is, so it has the same deadline. */}}
  progressDeadlineSeconds: {{ int .Values.progressDeadlineSeconds }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {{ include "draftlane.labels" $gateway }}
      {{- with $settings.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      terminationGracePeriodSeconds: 140 # the sleep and the drain
      {{- include "draftlane.pod" . | nindent 6 }}
      {{- include "draftlane.placement" $settings | indent 6 }}
      containers:
        - name: draftlane
          {{- include "draftlane.gatewayContainer" (dict "root" . "models" .Values.models) | nindent 10 }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- include "draftlane.gatewayVolumes" (dict "root" . "models" .Values.models) | indent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "draftlane.metadata" $gateway | nindent 2 }}
spec:
  selector: {{ include "draftlane.labels" $gateway }}
  ports:
    - {name: http, port: 8000}
---
{{ include "draftlane.budget" $gateway }}
{{- end }}

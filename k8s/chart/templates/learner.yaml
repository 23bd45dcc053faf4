{{- range $model := .Values.models }}
{{- if ($model.learner).enabled }}
{{- $learner := dict "root" $ "model" $model "component" "learner" }}
{{- if not $model.learner.volume }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "draftlane.metadata" $learner | nindent 2 }}
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: {{ $model.learner.storage | default "50Gi" | quote }}}
{{- end }}
---
{{ include "draftlane.deployment" $learner }}
---
{{ include "draftlane.grpcService" $learner }}
{{- end }}
{{- end }}

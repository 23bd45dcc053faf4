{{- /* Probes come from the pod's own node, which a policy never blocks. */}}
{{- if .Values.networkPolicy.enabled }}
{{- $gateways := include "draftlane.labels" (dict "root" . "component" (.Values.inferencePool.enabled | ternary "target" "gateway")) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "draftlane.metadata" (dict "root" . "component" "services") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{ include "draftlane.labels" (dict "root" .) }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [target, drafter, candidate, canary, learner]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {matchLabels: {{ $gateways }}}
      ports:
        - port: 50051
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote .Values.networkPolicy.monitoringNamespace }}}
      ports:
        - port: 9090
---
{{- /* The API and the gateway's metrics share a port. */}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "draftlane.metadata" (dict "root" . "component" "gateway") | nindent 2 }}
spec:
  podSelector: {matchLabels: {{ $gateways }}}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 8000
      {{- with .Values.networkPolicy.apiFrom }}
      from:
        - podSelector: {matchLabels: {{ include "draftlane.labels" (dict "root" $) }}}
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- range $model := .Values.models }}
{{- $target := dict "root" $ "model" $model "component" "target" }}
{{- if gt (include "draftlane.settings" $target | fromYaml).nodes 1.0 }}
---
{{- /* Ranks choose their ports at random, and use neither TLS nor keys. */}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "draftlane.metadata" (dict "root" $ "model" $model "component" "ranks") | nindent 2 }}
spec:
  podSelector: {matchLabels: {{ include "draftlane.labels" $target }}}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {matchLabels: {{ include "draftlane.labels" $target }}}
{{- end }}
{{- end }}
{{- end }}

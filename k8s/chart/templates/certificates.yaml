{{- /* A private authority, so that no certificate issued for anything else opens the services. */}}
{{- if and .Values.mtls.enabled (not .Values.mtls.existingSecrets) }}
{{- $prefix := include "draftlane.prefix" . }}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: {{ $prefix }}-self-signed
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ $prefix }}-ca
spec:
  isCA: true
  commonName: draftlane-ca
  secretName: {{ $prefix }}-ca
  duration: 87600h
  privateKey: {algorithm: ECDSA, rotationPolicy: Never}
  issuerRef: {name: {{ $prefix }}-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: {{ $prefix }}-ca
spec:
  ca: {secretName: {{ $prefix }}-ca}
{{- range $role := list "target" "drafter" "gateway" }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ $prefix }}-{{ $role }}
spec:
  secretName: {{ $prefix }}-{{ $role }}-tls
  commonName: draftlane-{{ $role }}
  dnsNames:
    {{- if eq $role "gateway" }}
    - {{ $prefix }}-gateway
    {{- else if and (eq $role "target") $.Values.inferencePool.enabled }}
    - localhost
    {{- else }}
    {{- range $model := $.Values.models }}
    {{- range $component := eq $role "target" | ternary (list "target") (list "drafter" "candidate" "canary") }}
    - {{ include "draftlane.name" (dict "root" $ "model" $model "component" $component) }}
    {{- end }}
    {{- if and (eq $role "drafter") ($model.learner).enabled }}
    - {{ include "draftlane.name" (dict "root" $ "model" $model "component" "learner") }}
    {{- end }}
    {{- end }}
    {{- end }}
  usages: [digital signature, {{ eq $role "gateway" | ternary "client" "server" }} auth]
  duration: 2160h
  privateKey: {algorithm: ECDSA}
  issuerRef: {name: {{ $prefix }}-ca}
{{- end }}
{{- end }}

# Generated from k8s/chart by `make manifests`. In your own copy, edit it freely.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: draftlane-services
  labels: {app.kubernetes.io/component: services, app.kubernetes.io/name: draftlane}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: draftlane}
    matchExpressions:
      - key: app.kubernetes.io/component
        operator: In
        values: [target, drafter, candidate, canary, learner]
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: gateway, app.kubernetes.io/name: draftlane}
      ports:
        - {port: 50051}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - {port: 9090}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: draftlane-gateway
  labels: {app.kubernetes.io/component: gateway, app.kubernetes.io/name: draftlane}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: gateway, app.kubernetes.io/name: draftlane}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: 8000}

# Probes come from the pod's own node, which a policy never blocks.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: draftlane-services
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: draftlane}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [target, drafter, canary]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: gateway}
      ports:
        - port: 50051
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - port: 9090
---
# The API and the gateway's metrics share a port. Add `from` to say who may use it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: draftlane-gateway
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: gateway}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 8000

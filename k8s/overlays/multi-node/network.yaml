# Ranks choose their ports at random, and use neither TLS nor keys. Only other target pods may reach those.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: draftlane-ranks
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: draftlane, app.kubernetes.io/component: target}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: draftlane, app.kubernetes.io/component: target}

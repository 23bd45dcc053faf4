# A target on two nodes of eight GPUs. Needs LeaderWorkerSet. We have run neither model: pin their revisions once you have.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: draftlane
resources:
  - ../multi-gpu
  - network.yaml
components:
  # - ../../components/autoscaling
  # - ../../components/dashboard
  # - ../../components/load-test
  # - ../../components/monitoring
  # - ../../components/mtls
  # - ../../components/shared-model-cache
patches:
  - path: target.yaml
  - path: drafter.yaml
  - path: group.yaml
    target: {kind: Deployment, name: draftlane-target}
    options: {allowKindChange: true, allowNameChange: true}
  # Only the first pod of a group serves.
  - target: {kind: Service, name: draftlane-target}
    patch: |
      - {op: add, path: /spec/selector/leaderworkerset.sigs.k8s.io~1worker-index, value: "0"}
  - target: {kind: ScaledObject}
    patch: |
      - op: replace
        path: /spec/scaleTargetRef
        value: {apiVersion: leaderworkerset.x-k8s.io/v1, kind: LeaderWorkerSet, name: draftlane-target-nodes}
# `make use-images REGISTRY=... TAG=...` rewrites this.
images:
  - name: draftlane-gateway
    newName: registry.example.com/draftlane-gateway
    newTag: "dev"

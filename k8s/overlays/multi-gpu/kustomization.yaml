# The gpu overlay, with a target on four GPUs of one node. We have run neither model: pin their revisions once you have.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: draftlane
resources:
  - ../gpu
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
# `make use-images REGISTRY=... TAG=...` rewrites this.
images:
  - name: draftlane-gateway
    newName: registry.example.com/draftlane-gateway
    newTag: "dev"

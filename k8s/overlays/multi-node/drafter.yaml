apiVersion: apps/v1
kind: Deployment
metadata:
  name: draftlane-drafter
spec:
  template:
    spec:
      containers:
        - name: draftlane
          env:
            - {name: DRAFTLANE_DRAFTER_MODEL, value: Qwen/Qwen3-1.7B}
            - {name: DRAFTLANE_DRAFTER_REVISION, value: main}
          resources:
            requests: {ephemeral-storage: 8Gi}

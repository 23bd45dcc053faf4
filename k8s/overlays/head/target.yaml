apiVersion: apps/v1
kind: Deployment
metadata:
  name: draftlane-target
spec:
  template:
    spec:
      containers:
        - name: draftlane
          env:
            - {name: DRAFTLANE_TARGET_MODEL, value: Qwen/Qwen3-4B}
            - {name: DRAFTLANE_TARGET_REVISION, value: main}
          resources:
            requests: {ephemeral-storage: 16Gi}

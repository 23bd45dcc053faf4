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
            - {name: DRAFTLANE_TARGET_MODEL, value: Qwen/Qwen3-32B}
            - {name: DRAFTLANE_TARGET_REVISION, value: main}
            - {name: DRAFTLANE_TARGET_TENSOR_PARALLEL_SIZE, value: "4"}
          resources:
            requests: {cpu: "8", memory: 48Gi, ephemeral-storage: 80Gi}
            limits: {memory: 48Gi, nvidia.com/gpu: 4}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # For NCCL. A container's own is 64 MiB.
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}

apiVersion: apps/v1
kind: Deployment
metadata:
  name: draftlane-target
spec:
  template:
    spec:
      containers:
        - name: draftlane
          command:
            - torchrun
            - --nnodes=$(LWS_GROUP_SIZE)
            - --node-rank=$(NODE_RANK)
            - --master-addr=$(LWS_LEADER_ADDRESS)
            - --nproc-per-node=gpu
            - --no-python
            - draftlane
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['leaderworkerset.sigs.k8s.io/worker-index']"}
            - {name: DRAFTLANE_TARGET_MODEL, value: Qwen/Qwen3-235B-A22B}
            - {name: DRAFTLANE_TARGET_REVISION, value: main}
            # The size in group.yaml, times a pod's GPUs.
            - {name: DRAFTLANE_TARGET_TENSOR_PARALLEL_SIZE, value: "16"}
            # torchrun kills the ranks 30 s after SIGTERM. From torch 2.12, TORCH_ELASTIC_SHUTDOWN_TIMEOUT changes that.
            - {name: DRAFTLANE_TARGET_DRAIN_TIMEOUT, value: "8"}
          resources:
            requests: {cpu: "16", memory: 96Gi, ephemeral-storage: 500Gi}
            limits: {memory: 96Gi, nvidia.com/gpu: 8}

apiVersion: batch/v1
kind: Job
metadata:
  name: draftlane-load-test
spec:
  backoffLimit: 0
  activeDeadlineSeconds: 36000 # 16 cells that each take all their time, and their last blocks
  ttlSecondsAfterFinished: 86400
  template:
    metadata:
      labels: {app.kubernetes.io/name: draftlane, app.kubernetes.io/component: load-test}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: draftlane
          image: draftlane-gateway
          # Only the log outlives the container, so its last line is the report, even if the gate fails.
          command:
            - sh
            - -c
            - |
              until draftlane status | grep '^ready'; do sleep 5; done
              draftlane bench
              code=$?
              echo "report archive: `tar -czC "$DRAFTLANE_BENCH_OUT" . | base64 -w0`"
              exit $code
          env:
            - {name: DRAFTLANE_STATUS_GATEWAY, value: "http://draftlane-gateway:8000"}
            - {name: DRAFTLANE_BENCH_GATEWAY, value: "http://draftlane-gateway:8000"}
            - {name: DRAFTLANE_BENCH_STREAMS, value: "1,4,8,16"}
            - {name: DRAFTLANE_BENCH_TOKENS, value: "128"}
            # A cell ends as soon as it is decided. On CPUs, ten pairs of blocks at 16 streams take about 20 minutes.
            - {name: DRAFTLANE_BENCH_MAX_SECONDS, value: "1800"}
            - {name: DRAFTLANE_BENCH_GATE, value: "0.99"}
            - {name: DRAFTLANE_BENCH_OUT, value: /tmp/report}
            - name: DRAFTLANE_API_KEY
              valueFrom:
                secretKeyRef: {name: draftlane-keys, key: api-key, optional: true}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}

apiVersion: apps/v1
kind: Deployment
metadata:
  name: draftlane-gateway
  labels: {app.kubernetes.io/component: gateway}
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: gateway}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/component: gateway}
    spec:
      terminationGracePeriodSeconds: 140 # the sleep and the drain
      containers:
        - name: draftlane
          image: draftlane-gateway
          args: [serve]
          env:
            - {name: DRAFTLANE_SERVE_HOST, value: 0.0.0.0}
            - {name: DRAFTLANE_SERVE_PORT, value: "8000"}
            - {name: DRAFTLANE_SERVE_TARGET, value: "draftlane-target:50051"}
            - {name: DRAFTLANE_SERVE_DRAFTER, value: "draftlane-drafter:50051"}
            - {name: DRAFTLANE_SERVE_DRAIN_TIMEOUT, value: "120"}
            - {name: DRAFTLANE_SERVE_PATIENCE, value: "120"} # for a lone target to be replaced
            - name: DRAFTLANE_API_KEY
              valueFrom:
                secretKeyRef: {name: draftlane-keys, key: api-key, optional: true}
            - name: DRAFTLANE_API_KEYS
              valueFrom:
                secretKeyRef: {name: draftlane-keys, key: api-keys, optional: true}
            - name: DRAFTLANE_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: draftlane-keys, key: admin-key, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          # The port opens once each replica has been timed.
          startupProbe:
            httpGet: {port: http, path: /live}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {port: http, path: /health}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {port: http, path: /live}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            # SIGTERM closes the port, so the pod must have left the Service by then.
            preStop:
              sleep: {seconds: 10}
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: draftlane-gateway
  labels: {app.kubernetes.io/component: gateway}
spec:
  selector: {app.kubernetes.io/component: gateway}
  ports:
    - {name: http, port: 8000}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: draftlane-gateway
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: gateway}
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow

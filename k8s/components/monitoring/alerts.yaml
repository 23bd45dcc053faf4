apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: draftlane
spec:
  groups:
    - name: draftlane
      rules:
        - alert: DraftlaneHasNoTarget
          expr: max by (namespace, model_name) (draftlane_ready) == 0
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: No target takes requests. `draftlane status` in a gateway pod says why.
        - alert: DraftlaneHasNoGateway
          expr: count by (namespace) (draftlane_service_lanes) unless count by (namespace) (draftlane_ready)
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: The services are up, and no gateway answers.
        - alert: DraftlaneFailsRequests
          expr: sum by (namespace, code) (rate(draftlane_http_errors_total{code=~"429|5.."}[5m])) > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Requests keep getting {{ $labels.code }}.
        - alert: DraftlaneQueueDoesNotClear
          expr: sum by (namespace) (vllm:num_requests_waiting) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: Requests have been waiting for 15 minutes on end. Add a target, or enlarge its cache.
        - alert: DraftlaneHasNoDrafter
          expr: max by (namespace, pod) (draftlane_drafter_attached) == 0
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.pod }} decodes without a drafter. Replies are the same, and may be slower."

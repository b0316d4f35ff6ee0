# A Prometheus rule file. The chart and a Kustomize component have it as a PrometheusRule.
groups:
- name: laminate
  rules:
  - alert: LaminatePoolDegraded
    expr: max by (pool, condition) (laminate_pool_degraded) > 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: "Pool {{ $labels.pool }} is {{ $labels.condition }}; see `laminate status {{ $labels.pool }}`"
  - alert: LaminateNodeFailed
    expr: sum by (pool) (laminate_pool_nodes{state=~"failedTo.*"}) > 0
    for: 15m
    labels: {severity: critical}
    annotations:
      summary: "Nodes of pool {{ $labels.pool }} failed to update or have not come back"
  - alert: LaminateDrainBlocked
    expr: max by (pool) (laminate_pool_drain_blocked) > 0
    for: 1h
    labels: {severity: warning}
    annotations:
      summary: "A drain in pool {{ $labels.pool }} has waited an hour for a pod"
  - alert: LaminateDrift
    expr: max by (pool) (laminate_pool_drifted_nodes) > 0
    for: 30m
    labels: {severity: warning}
    annotations:
      summary: "Managed files were changed on nodes of pool {{ $labels.pool }}; see `laminate repair`"
  - alert: LaminatePoolOffRelease
    expr: max by (pool) (laminate_pool_off_release) > 0
    for: 1h
    labels: {severity: warning}
    annotations:
      summary: "Pool {{ $labels.pool }} is not built on the OpenShift release's OS image"
  - alert: LaminateNoLeader
    expr: absent(laminate_append_duration_seconds_count)
    for: 10m
    labels: {severity: critical}
    annotations:
      summary: "No laminate controller is leading; run `laminate doctor`"

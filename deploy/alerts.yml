# Prometheus alert rules. They assume that the scrape job is named `tldp`. docs/operations.md describes the metrics.
groups:
  - name: tldp
    rules:
      - alert: TldpDown
        expr: up{job="tldp"} == 0 or absent(up{job="tldp"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The service cannot be scraped. Check that it runs, and that Prometheus has the read key.
      - alert: TldpNotReady
        # With --workers, each scrape reaches a different process.
        expr: max without (worker) (tldp_ready) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The database accepts no writes, so clients use their fallback prices. See the service log.
      - alert: TldpCriticalAlarm
        expr: max by (job, market) (tldp_critical_alarms) > 0
        labels: { severity: critical }
        annotations:
          summary: GET /markets/{{ $labels.market }} has the evidence of a critical alarm and the action to take.
      - alert: TldpAlarm
        expr: max by (job, market, kind) (tldp_alarm) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The alarm {{ $labels.kind }} is active in market {{ $labels.market }}.
      - alert: TldpInternalErrors
        expr: sum by (job) (increase(tldp_responses_total{status="500"}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: A request failed with status 500. The service log has the exception.
      - alert: TldpOverloaded
        expr: >-
          sum by (job) (rate(tldp_responses_total{status="503"}[5m]))
          / sum by (job) (rate(tldp_responses_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: More than 1% of the requests get 503. The service is overloaded, or its database is slow.
      - alert: TldpInvalidRequests
        expr: >-
          sum by (job) (rate(tldp_responses_total{status="422"}[5m]))
          / sum by (job) (rate(tldp_responses_total[5m])) > 0.01
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: More than 1% of the requests get 422. A client sends what the configuration does not allow.
      - alert: TldpTrainingFails
        expr: sum by (job) (increase(tldp_refit_failures_total[10m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Training fails repeatedly, and the last valid model is serving. See the service log.
      - alert: TldpMarketPaused
        expr: max by (job, market) (tldp_paused) == 1
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: Market {{ $labels.market }} has been paused for an hour.

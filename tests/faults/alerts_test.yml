# Unit tests of deploy/alerts.yml for `promtool test rules`. They compare the firing alerts, without their summaries.
rule_files: [../../deploy/alerts.yml]
evaluation_interval: 1m
tests:
  - name: a healthy service with a few rejected requests raises no alert
    interval: 1m
    input_series:
      - { series: 'up{job="tldp"}', values: 1x70 }
      - { series: 'tldp_ready{job="tldp", worker="a:1"}', values: 1 1 0 1x67 }
      - { series: 'tldp_critical_alarms{job="tldp", market="shop"}', values: 0x70 }
      - { series: 'tldp_alarm{job="tldp", market="shop", kind="silence"}', values: 0x70 }
      - { series: 'tldp_paused{job="tldp", market="shop"}', values: 1x30 0x39 }
      - { series: 'tldp_refit_failures_total{job="tldp", worker="a:1"}', values: 0 1x69 }
      - { series: 'tldp_responses_total{job="tldp", status="200"}', values: 0+1000x70 }
      - { series: 'tldp_responses_total{job="tldp", status="422"}', values: 0+5x70 }
      - { series: 'tldp_responses_total{job="tldp", status="500"}', values: 0x70 }
      - { series: 'tldp_responses_total{job="tldp", status="503"}', values: 0+5x70 }
    promql_expr_test:
      - { expr: 'count_over_time(ALERTS{alertstate="firing"}[70m])', eval_time: 70m, exp_samples: [] }

  - name: each fault raises one alert, although two replicas report it
    interval: 1m
    input_series:
      - { series: 'up{job="tldp", instance="c"}', values: 0x70 }
      - { series: 'tldp_ready{job="tldp", instance="a", worker="a:1"}', values: 0x70 }
      - { series: 'tldp_critical_alarms{job="tldp", instance="a", market="shop"}', values: 1x70 }
      - { series: 'tldp_critical_alarms{job="tldp", instance="b", market="shop"}', values: 1x70 }
      - { series: 'tldp_alarm{job="tldp", instance="a", market="shop", kind="silence"}', values: 1x70 }
      - { series: 'tldp_alarm{job="tldp", instance="b", market="shop", kind="silence"}', values: 1x70 }
      - { series: 'tldp_paused{job="tldp", market="shop"}', values: 1x70 }
      - { series: 'tldp_refit_failures_total{job="tldp", worker="a:1"}', values: 0+6x70 }
      - { series: 'tldp_responses_total{job="tldp", status="200"}', values: 0+1000x70 }
      - { series: 'tldp_responses_total{job="tldp", status="422"}', values: 0+20x70 }
      - { series: 'tldp_responses_total{job="tldp", status="500"}', values: 0x65 1x4 }
      - { series: 'tldp_responses_total{job="tldp", status="503"}', values: 0+20x70 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 70m
        exp_samples:
          - { labels: '{alertname="TldpDown"}', value: 1 }
          - { labels: '{alertname="TldpNotReady"}', value: 1 }
          - { labels: '{alertname="TldpCriticalAlarm"}', value: 1 }
          - { labels: '{alertname="TldpAlarm"}', value: 1 }
          - { labels: '{alertname="TldpInternalErrors"}', value: 1 }
          - { labels: '{alertname="TldpOverloaded"}', value: 1 }
          - { labels: '{alertname="TldpInvalidRequests"}', value: 1 }
          - { labels: '{alertname="TldpTrainingFails"}', value: 1 }
          - { labels: '{alertname="TldpMarketPaused"}', value: 1 }

  - name: a missing scrape job raises an alert
    interval: 1m
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples: [{ labels: '{alertname="TldpDown"}', value: 1 }]

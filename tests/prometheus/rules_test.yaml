# For `promtool test rules`.
rule_files: [../../config/prometheus.rules]
tests:
  - name: a sound controller with a short backlog and a few errors raises nothing
    interval: 1m
    input_series:
      - {series: 'up{job="vsup",instance="a"}', values: '1x40'}
      - {series: 'vsup_controller_warnings{job="vsup",instance="a"}', values: '0x40'}
      - {series: 'vsup_undelivered_events{job="vsup",instance="a",consumer="pager"}', values: '0x24 7x5 0x10'}
      - {series: 'vsup_intake_requests_total{job="vsup",instance="a",kind="alarm",status="200"}', values: '0+100x40'}
      - {series: 'vsup_intake_requests_total{job="vsup",instance="a",kind="alarm",status="503"}', values: '0+1x40'}
      - {series: 'vsup_beats_total{job="vsup",instance="a",carrier="udp",outcome="taken"}', values: '0+90x40'}
      - {series: 'vsup_beats_total{job="vsup",instance="a",carrier="tls",outcome="taken"}', values: '0+10x40'}
      - {series: 'vsup_store_write_seconds_bucket{job="vsup",instance="a",le="1"}', values: '0+99x40'}
      - {series: 'vsup_store_write_seconds_bucket{job="vsup",instance="a",le="2.5"}', values: '0+100x40'}
      - {series: 'vsup_store_write_seconds_bucket{job="vsup",instance="a",le="+Inf"}', values: '0+100x40'}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 30m, exp_samples: []}
  - name: each fault raises its alert
    interval: 1m
    input_series:
      - {series: 'up{job="vsup",instance="a"}', values: '0x40'}
      - {series: 'vsup_controller_warnings{job="vsup",instance="a"}', values: '1x40'}
      - {series: 'vsup_undelivered_events{job="vsup",instance="a",consumer="pager"}', values: '7x40'}
      - {series: 'vsup_intake_requests_total{job="vsup",instance="a",kind="alarm",status="200"}', values: '0+100x40'}
      - {series: 'vsup_intake_requests_total{job="vsup",instance="a",kind="alarm",status="503"}', values: '0+20x40'}
      - {series: 'vsup_beats_total{job="vsup",instance="a",carrier="tls",outcome="taken"}', values: '0+100x40'}
      - {series: 'vsup_store_write_seconds_bucket{job="vsup",instance="a",le="1"}', values: '0+50x40'}
      - {series: 'vsup_store_write_seconds_bucket{job="vsup",instance="a",le="2.5"}', values: '0+100x40'}
      - {series: 'vsup_store_write_seconds_bucket{job="vsup",instance="a",le="+Inf"}', values: '0+100x40'}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="VsupControllerDown"}', value: 1}
          - {labels: '{alertname="VsupControllerFault"}', value: 1}
          - {labels: '{alertname="VsupAlarmsUndelivered"}', value: 1}
          - {labels: '{alertname="VsupIntakeFailing"}', value: 1}
          - {labels: '{alertname="VsupStoreSlow"}', value: 1}
          - {labels: '{alertname="VsupBeatsByTls"}', value: 1}

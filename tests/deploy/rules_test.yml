# promtool's unit tests. Its clock starts at 0.
rule_files: [../../deploy/prometheus/rules.yml]
evaluation_interval: 1m

tests:
  - name: a new error alerts for a while, and a lesser finding never
    interval: 1m
    input_series:
      - {series: 'ulpfuzz_last_finding_timestamp_seconds{instance="h", severity="error"}', values: 0x29 1800x40}
      - {series: 'ulpfuzz_last_finding_timestamp_seconds{instance="h", severity="edge"}', values: 0+60x70}
    alert_rule_test:
      - {eval_time: 25m, alertname: UlpfuzzNewError}
      - eval_time: 31m
        alertname: UlpfuzzNewError
        exp_alerts:
          - exp_labels: {instance: h, severity: warning}
            exp_annotations: {summary: The campaign on h has a new error. `ulpfuzz triage` lists it.}
      - {eval_time: 50m, alertname: UlpfuzzNewError}

  - name: progress stops
    interval: 1m
    input_series:
      - {series: 'ulpfuzz_last_progress_timestamp_seconds{instance="h"}', values: 0+60x30 1800x40}
    alert_rule_test:
      - {eval_time: 40m, alertname: UlpfuzzStalled}
      - eval_time: 55m
        alertname: UlpfuzzStalled
        exp_alerts:
          - exp_labels: {instance: h, severity: critical}
            exp_annotations: {summary: The campaign on h has stopped running cases.}

  - name: a device is quarantined, and later the driver dies
    interval: 1m
    input_series:
      - {series: 'ulpfuzz_quarantined_devices{instance="h"}', values: 0x9 2x10 stale}
    alert_rule_test:
      - {eval_time: 5m, alertname: UlpfuzzDeviceQuarantined}
      - eval_time: 15m
        alertname: UlpfuzzDeviceQuarantined
        exp_alerts:
          - exp_labels: {instance: h, severity: critical}
            exp_annotations: {summary: The campaign on h has quarantined 2 of its devices.}
      - {eval_time: 20m, alertname: UlpfuzzDriverGone}
      - eval_time: 30m
        alertname: UlpfuzzDriverGone
        exp_alerts:
          - exp_labels: {instance: h, severity: warning}
            exp_annotations: {summary: "The driver on h has ended. If it was killed, the same command resumes."}
      - {eval_time: 90m, alertname: UlpfuzzDriverGone}

  - name: the same restarts are a crash loop only where few cases run
    interval: 1m
    input_series:
      - {series: 'ulpfuzz_restarts_total{instance="looping", cause="crash"}', values: 0+30x40}
      - {series: 'ulpfuzz_cases_total{instance="looping", verdict="failed"}', values: 0+30x40}
      - {series: 'ulpfuzz_restarts_total{instance="busy", cause="crash"}', values: 0+30x40}
      - {series: 'ulpfuzz_cases_total{instance="busy", verdict="passed"}', values: 0+60000x40}
    alert_rule_test:
      - {eval_time: 5m, alertname: UlpfuzzCrashLoop}
      - eval_time: 30m
        alertname: UlpfuzzCrashLoop
        exp_alerts:
          - exp_labels: {instance: looping, severity: warning}
            exp_annotations: {summary: The campaign on looping restarts a process for every few cases.}

  - name: one failed write is no alert, and an outage is
    interval: 1m
    input_series:
      - {series: 'ulpfuzz_storage_errors_total{instance="h"}', values: 0 1x18 1+6x10}
    alert_rule_test:
      - {eval_time: 5m, alertname: UlpfuzzCannotWrite}
      - eval_time: 28m
        alertname: UlpfuzzCannotWrite
        exp_alerts:
          - exp_labels: {instance: h, severity: critical}
            exp_annotations: {summary: "The campaign on h cannot write to its folder, and will soon stop."}

groups:
  - name: ulpfuzz
    rules:
      # By its time, so that a finding from before the first scrape alerts and a resumed one does not.
      - alert: UlpfuzzNewError
        expr: time() - ulpfuzz_last_finding_timestamp_seconds{severity="error"} < 900
        labels: {severity: warning}
        annotations:
          summary: The campaign on {{ $labels.instance }} has a new error. `ulpfuzz triage` lists it.

      - alert: UlpfuzzStalled
        expr: time() - ulpfuzz_last_progress_timestamp_seconds > 900
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The campaign on {{ $labels.instance }} has stopped running cases.

      # A dead driver serves no metrics. This also fires, for an hour, when a campaign has finished.
      - alert: UlpfuzzDriverGone
        expr: last_over_time(ulpfuzz_quarantined_devices[1h]) unless ulpfuzz_quarantined_devices
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The driver on {{ $labels.instance }} has ended. If it was killed, the same command resumes.

      # A kernel that crashes now and then is a finding. This is for a campaign that does little else.
      - alert: UlpfuzzCrashLoop
        expr: >-
          sum by (job, instance) (rate(ulpfuzz_restarts_total[10m]))
          > 0.05 * sum by (job, instance) (rate(ulpfuzz_cases_total[10m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The campaign on {{ $labels.instance }} restarts a process for every few cases.

      - alert: UlpfuzzDeviceQuarantined
        expr: ulpfuzz_quarantined_devices > 0
        labels: {severity: critical}
        annotations:
          summary: The campaign on {{ $labels.instance }} has quarantined {{ $value }} of its devices.

      - alert: UlpfuzzCannotWrite
        expr: rate(ulpfuzz_storage_errors_total[2m]) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: The campaign on {{ $labels.instance }} cannot write to its folder, and will soon stop.

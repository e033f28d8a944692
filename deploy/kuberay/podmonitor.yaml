# Ray's service discovery does not list a driver's endpoint, so the head's port is named here.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: ulpfuzz
  labels:
    release: prometheus # whatever your Prometheus selects its monitors by
spec:
  jobLabel: app.kubernetes.io/part-of
  selector:
    matchLabels:
      app.kubernetes.io/part-of: ulpfuzz
      ray.io/node-type: head
  podMetricsEndpoints:
    - port: ulpfuzz
      interval: 15s

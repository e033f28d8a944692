"""Ray actors, their placement, and Prometheus metrics."""

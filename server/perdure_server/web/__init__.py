"""The HTTP port: the dashboard, the health checks and the metrics."""

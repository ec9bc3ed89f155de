"""The HTTP port: the API, the dashboard, the health checks and the metrics."""

"""The HTTP edge: the dashboard, health and metrics."""

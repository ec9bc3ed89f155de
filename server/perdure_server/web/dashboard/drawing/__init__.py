"""Computes the coordinates of the dashboard's chart, graph and timeline. The templates turn them into SVG."""

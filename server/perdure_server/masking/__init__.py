"""Replaces a run's secrets with a placeholder in everything that is shown."""

"""Exports a run's workflow histories, so that they can be replayed."""

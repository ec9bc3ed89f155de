"""Runs the attempts of handlers, inside their middleware."""

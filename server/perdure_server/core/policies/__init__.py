"""Policies: which of them apply to a stage, and the state of their limits."""

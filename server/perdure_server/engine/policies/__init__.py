"""Enforces the limits of policies while stages are dispatched."""

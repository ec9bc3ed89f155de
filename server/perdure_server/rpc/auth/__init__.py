"""Decides who may call: API keys, roles, and the secret of an embedded server."""

"""The HTTP API: every RPC as JSON, short routes for runs and entities, signed addresses and webhooks."""

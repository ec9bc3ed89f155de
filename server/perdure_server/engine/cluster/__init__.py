"""Notifications between the servers that share one PostgreSQL database."""

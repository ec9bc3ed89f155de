"""Lets callers of other releases work with this server, or refuses them clearly."""

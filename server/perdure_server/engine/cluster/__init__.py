"""What the servers that share one PostgreSQL tell each other after a commit."""

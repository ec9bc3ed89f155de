"""What differs between SQLite and PostgreSQL: connections, locks, URLs, clocks and backups."""

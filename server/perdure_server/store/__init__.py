"""Tables, queries and migrations. Nothing is decided here."""

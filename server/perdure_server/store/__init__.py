"""The tables, queries and migrations. The store reads and writes what the core has decided, and decides nothing."""

"""The stored formats of a `state` column, one module for each format number that a row can have."""

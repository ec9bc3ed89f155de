"""Encryption at rest: the key file, the cipher of the encrypted columns, and `perdure db rekey`."""

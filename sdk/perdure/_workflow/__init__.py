"""Runs workflow code deterministically: history in, steps out. There is no I/O here."""

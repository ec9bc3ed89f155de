"""Bounds the memory and threads that callers can use, and shares them fairly."""

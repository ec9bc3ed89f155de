"""The rules. No I/O, clock or global randomness: every decision is handed a `Moment`."""

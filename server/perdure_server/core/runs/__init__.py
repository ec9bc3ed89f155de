"""Whole runs: starting one, pausing or cancelling it, its timers and its shared context."""

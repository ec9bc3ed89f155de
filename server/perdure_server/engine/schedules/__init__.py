"""Fires the ticks of schedules, in the same transaction as the runs that they start."""

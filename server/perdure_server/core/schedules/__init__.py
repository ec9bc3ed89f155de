"""Schedules: when they tick, and what each tick does."""

"""Carries out the rules of `core/coordination/`: locks what they need, and does the runs' follow-ups."""

"""Workflows: stages whose code a worker runs in turns, and replays from a history."""

"""Scenario: whether one caller's load makes an unrelated caller wait, and how the load's cost grows."""

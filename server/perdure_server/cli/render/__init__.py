"""Turns runs and stages into text for a terminal or a pipe."""

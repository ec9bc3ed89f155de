"""Reads the streams of runs."""

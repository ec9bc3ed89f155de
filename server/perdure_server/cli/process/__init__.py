"""Logging and signal handling for the commands that keep running: `server`, `worker` and `dev`."""

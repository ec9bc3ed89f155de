"""Logging, signal handling and allocator settings for the commands that keep running: `server`, `worker` and `dev`."""

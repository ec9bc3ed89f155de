"""Runs an app with no separate server: on a server embedded in this process, or against a recorded history."""

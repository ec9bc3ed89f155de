"""Checks that a workflow's code fits its recorded history, and keeps a replay the same as the first run."""

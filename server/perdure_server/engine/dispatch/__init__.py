"""Matches ready stages with the workers that are asking for tasks, and builds those tasks."""

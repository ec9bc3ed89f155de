"""Runs the turns of workflows. A turn is one lease of a workflow, in which its code reads new history entries."""

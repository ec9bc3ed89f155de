"""Rerun, skip and a workflow's retry: the operations that reset or remove stages of a run."""

"""Rerun, skip and a workflow's retry, which are the only things that take a run's graph backwards."""

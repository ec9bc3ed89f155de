"""Runs the handlers that have `process=True` in child processes.

`pool.py` and `call.py` are the worker's side, and `child.py` is the child's. A keeper stands between the two
processes, and kills the child and all its descendants when the worker says so or dies.
"""

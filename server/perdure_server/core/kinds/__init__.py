"""The kinds of stage. Each module validates, begins, wakes, resets and describes the stages of one kind.

`model/kind.py` defines what a kind must do, and `registry.py` lists the kinds.
"""

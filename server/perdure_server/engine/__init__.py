"""The commit loop: it takes commands, has the core decide them, and answers once the changes are on disk.

Start with `engine.py`, which is the loop, and `writer.py`, which runs the loop on a thread.
"""

"""The worker, which leases tasks from the server, runs them, and reports their results.

`leases/` talks to the server. Leasing, renewing and reporting each have a thread of their own, so no handler
can delay them. `handlers/` runs handlers, on the event loop or on threads. `workflows/` runs workflows'
turns, on threads. `processes/` runs the handlers that have `process=True`, and `database/` works in the
application's own database. `worker.py` connects these parts, and `slots.py` counts the attempts that they share.
"""

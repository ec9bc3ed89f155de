"""The worker. Handlers run on an event loop or on threads; leasing, renewing and reporting each have a
thread of their own, so no handler can hold them up."""

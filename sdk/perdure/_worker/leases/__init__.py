"""The worker's calls to the server: it asks for tasks, renews their leases, and reports their results."""

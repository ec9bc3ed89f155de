"""A worker that uses only HTTP, JSON and Python's standard library. It serves the handlers of docs/reference/conformance.md."""

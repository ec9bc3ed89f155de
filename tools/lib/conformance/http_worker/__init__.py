"""The handlers of docs/reference/conformance.md, in a worker that uses only HTTP, JSON and the standard library."""

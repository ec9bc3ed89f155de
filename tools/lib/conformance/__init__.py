"""The conformance suite, and the Python worker that passes it."""

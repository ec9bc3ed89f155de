"""The code of `tools/conformance`: the checks of the worker protocol, and the Python worker that passes them."""

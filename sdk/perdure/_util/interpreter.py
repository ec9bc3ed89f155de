"""Finds the Python interpreter with which a worker can start another process."""

import sys
from pathlib import Path


def python_executable() -> str:
    """Return `sys.executable`. Raise `OSError` if that is another program, such as a frozen application or uWSGI."""
    is_python = Path(sys.executable).name.lower().startswith(("python", "pypy"))
    if getattr(sys, "frozen", False) or not is_python:
        raise OSError(f"{sys.executable!r} is not a Python interpreter")
    return sys.executable

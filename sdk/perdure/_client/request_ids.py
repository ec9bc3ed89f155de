"""Small pieces that several calls put in their requests."""

import os
import time


def request_id() -> str:
    """Unique, and roughly in order of time, which keeps the server's index of them compact."""
    return f"{time.time_ns() // 1000:014x}{os.urandom(9).hex()}"

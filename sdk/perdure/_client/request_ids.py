"""Request ids, by which the server recognises a repeated call and applies it only once."""

import os
import time


def request_id() -> str:
    """Return a new id. Ids are roughly in order of time, which keeps the server's index of them compact."""
    return f"{time.time_ns() // 1000:014x}{os.urandom(9).hex()}"

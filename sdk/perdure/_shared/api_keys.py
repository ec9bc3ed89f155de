"""Makes API keys."""

import os


def new_key() -> str:
    return f"pdk_{os.urandom(32).hex()}"

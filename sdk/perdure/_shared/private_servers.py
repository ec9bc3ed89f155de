"""The secrets of embedded servers, which only their own process may call.

A secret exists only in memory, so no other process can learn it. When a client or worker in this process is given
the address of such a server, it sends the secret with each call.
"""

from collections.abc import Iterator
from contextlib import contextmanager

HEADER = "perdure-process-secret"

_secret_of: dict[str, str] = {}


@contextmanager
def known(address: str, secret: str) -> Iterator[None]:
    """Register the secret of the server at `address` for the length of the block."""
    _secret_of[address] = secret
    try:
        yield
    finally:
        del _secret_of[address]


def metadata_for(address: str) -> tuple[tuple[str, str], ...]:
    secret = _secret_of.get(address)
    return () if secret is None else ((HEADER, secret),)

"""The secrets of the servers in this process that only this process may call.

A secret exists in memory alone, so no other process can learn it. A client or worker of this process that is
given such a server's address sends the secret with each call.
"""

from collections.abc import Iterator
from contextlib import contextmanager

HEADER = "perdure-process-secret"

_secret_of: dict[str, str] = {}


@contextmanager
def known(address: str, secret: str) -> Iterator[None]:
    _secret_of[address] = secret
    try:
        yield
    finally:
        del _secret_of[address]


def metadata_for(address: str) -> tuple[tuple[str, str], ...]:
    secret = _secret_of.get(address)
    return () if secret is None else ((HEADER, secret),)

"""The queues that the worker lists: those that it was given, and one of its own."""

import os
from collections.abc import Iterable

_OWN_PREFIX = "worker:"
_ID_BYTES, _NAME_BYTES, _GIVEN_QUEUES = 60, 100, 99


def given_queues(names: Iterable[str]) -> list[str]:
    """Return each name once. Raise ValueError if a worker can't list them."""
    distinct = list(dict.fromkeys(names))
    if len(distinct) > _GIVEN_QUEUES:
        raise ValueError(f"a worker can be given at most {_GIVEN_QUEUES} queues, not {len(distinct)}")
    for name in distinct:
        if not (name.strip() and name.isprintable() and len(name.encode()) <= _NAME_BYTES):
            raise ValueError(f"queue {name!r}: a name is printable text of 1 to {_NAME_BYTES} bytes")
        if name.startswith(_OWN_PREFIX):
            raise ValueError(f"queue {name!r}: names that begin with {_OWN_PREFIX!r} are workers' own")
    return distinct


def new_own_queue(worker_id: str) -> str:
    # A worker that is started again may have the same id, but need not have the same files.
    short_id = worker_id.encode()[:_ID_BYTES].decode(errors="ignore")
    return f"{_OWN_PREFIX}{short_id}/{os.urandom(6).hex()}"

# mypy: disable-error-code="import-not-found, untyped-decorator"
"""The workload as a DBOS app. It runs in the peer's environment, whose packages mypy cannot see."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from dbos import DBOS


@DBOS.step()
def increment(count: int) -> int:
    return count + 1


@DBOS.workflow()
def chain(steps: int) -> int:
    count = 0
    for _ in range(steps):
        count = increment(count)
    return count


@contextmanager
def launched(db: str) -> Iterator[None]:
    DBOS(config={"name": "bench", "system_database_url": db, "log_level": "ERROR", "run_admin_server": False})
    DBOS.launch()
    try:
        yield
    finally:
        DBOS.destroy()


if __name__ == "__main__":
    with launched(sys.argv[1]):
        print("migrated", flush=True)

"""Remembers the runs that were counted, so that no run which comes to match later is acted on."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from tempfile import SpooledTemporaryFile
from typing import NamedTuple

from perdure import RunSummary

_SAMPLES = 5
# A longer list of runs moves to a temporary file.
_BYTES_IN_MEMORY = 1 << 20


class Selection(NamedTuple):
    total: int
    newest: list[RunSummary]
    # Each run's id, with the version that it had when it was counted.
    versions: Iterator[tuple[str, int]]


@contextmanager
def remembered(runs: Iterable[RunSummary]) -> Iterator[Selection]:
    with SpooledTemporaryFile(_BYTES_IN_MEMORY, "w+") as file:
        total, newest = 0, []
        for total, run in enumerate(runs, 1):
            file.write(f"{run.id} {run.version}\n")
            if total <= _SAMPLES:
                newest.append(run)

        file.seek(0)
        yield Selection(total, newest, ((run_id, int(version)) for run_id, version in map(str.split, file)))

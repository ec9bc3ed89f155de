"""Remembers the runs that were counted, so that no run which comes to match later is acted on."""

import json
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from tempfile import SpooledTemporaryFile
from typing import NamedTuple

from perdure import RunSummary

_SAMPLES = 5
# A longer list of runs moves to a temporary file.
_BYTES_IN_MEMORY = 1 << 20


class CountedRun(NamedTuple):
    id: str
    # The version that the run had when it was counted.
    version: int
    name: str
    key: str | None


class Selection(NamedTuple):
    total: int
    newest: list[RunSummary]
    runs: Iterator[CountedRun]


@contextmanager
def stored_selection(runs: Iterable[RunSummary], *, oldest_first: bool) -> Iterator[Selection]:
    """Read all the runs, which must come newest first, and keep their list for the length of the block."""
    with SpooledTemporaryFile(_BYTES_IN_MEMORY) as file:
        starts, newest = array("Q"), list[RunSummary]()
        for run in runs:
            starts.append(file.tell())
            file.write(f"{json.dumps(CountedRun(run.id, run.version, run.name, run.key))}\n".encode())
            if len(newest) < _SAMPLES:
                newest.append(run)

        def read(start: int) -> CountedRun:
            file.seek(start)
            return CountedRun(*json.loads(file.readline()))

        yield Selection(len(starts), newest, map(read, reversed(starts) if oldest_first else starts))

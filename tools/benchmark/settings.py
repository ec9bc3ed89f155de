"""What every scenario is told."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass

from _processes import Postgres


@dataclass(frozen=True)
class Settings:
    # With none chosen, `steps` measures both databases and the rest use SQLite.
    db: str | None
    postgres: Postgres | None
    repeats: int
    seconds: float
    fanout_sizes: tuple[int, int]
    waiting_runs: int
    timers: int
    days: int
    workflow_lengths: tuple[int, int]
    gather_width: int
    suspended_workflows: int
    with_peers: bool

    def rounds(self, scenario: str) -> Iterator[int]:
        """Count the repeats from 0, and show the progress on a terminal."""
        for number in range(self.repeats):
            if sys.stderr.isatty():
                print(f"{scenario}: round {number + 1} of {self.repeats}", end="\r", file=sys.stderr)
            yield number

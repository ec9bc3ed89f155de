"""The settings that the command line gives to every scenario."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from lib.postgres import Postgres


@dataclass(frozen=True)
class Settings:
    # If this is None, `steps` and `bystander` measure both databases, and the other scenarios use SQLite.
    db: str | None
    postgres: Postgres | None
    repeats: int
    seconds: float
    scale: float
    with_peers: bool
    # These two restrict `bystander` to some loads and to one size. By default it measures them all.
    loads: Sequence[str] = ()
    only_size: str | None = None

    def size(self, full: int, least: int = 1) -> int:
        return max(round(full * self.scale), least)

    def sizes(self, full: int, least: int = 10) -> tuple[int, int]:
        """Return a tenth of the scaled size, and the scaled size."""
        size = self.size(full, least)
        return size // 10, size

    def rounds(self, scenario: str) -> Iterator[int]:
        """Count the repeats from 0, and show the progress on a terminal."""
        for number in range(self.repeats):
            if sys.stderr.isatty():
                print(f"{scenario}: round {number + 1} of {self.repeats}", end="\r", file=sys.stderr)
            yield number


def rotated(names: Iterable[str], round_number: int) -> list[str]:
    """Return the names in this round's order. The order rotates, so that no contender always goes first."""
    order = list(names)
    first = round_number % len(order)
    return order[first:] + order[:first]

"""Makes the ids of runs, log lines and large operations."""

from random import Random


class Ids:
    """Makes ids that sort in order of creation, so that new rows land next to each other in an index."""

    def __init__(self, random: Random) -> None:
        self._random = random
        self._last_micros = 0

    @staticmethod
    def first_at(time: float) -> str:
        """Return a string that sorts before every id that is made at or after this time."""
        return f"{round(time * 1e6):014x}"

    @staticmethod
    def time_of(made: str) -> float:
        return int(made[:14], 16) / 1e6

    def make(self, now: float) -> str:
        self._last_micros = max(self._last_micros + 1, round(now * 1e6))
        return f"{self._last_micros:014x}{self._random.getrandbits(48):012x}"

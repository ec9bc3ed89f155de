"""Says when the next sweep is due.

In a *sweep*, the engine drops what it remembers about due timers, queued stages and the like, and asks the database
again. Notifications between servers can be lost, and a server can die with work pending, so on a shared database
regular sweeps are what guarantees that all work is found. The only server of a SQLite file sweeps only on request.
"""

from math import inf

from perdure_server.store.database import Database

# A server behind a connection pooler receives no notifications, so it must sweep far more often.
_INTERVAL, _POOLED_INTERVAL = 5, 0.25


class SweepTimer:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.next_due = -inf

    def request(self, at: float = -inf) -> None:
        """Have a sweep happen by the time `at`, or by default before the next batch of commands."""
        self.next_due = min(self.next_due, at)

    def restart(self, now: float) -> None:
        """Schedule the next regular sweep. Call this when a sweep is made."""
        interval = _POOLED_INTERVAL if self._database.is_pooled else _INTERVAL
        self.next_due = now + interval if self._database.shared else inf

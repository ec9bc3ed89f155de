"""Tracks whether the database is reachable, and whether it may have lost commits.

A database can go back to an earlier state, through a failover or a restore. And after an outage the engine cannot
know whether its last commit went through. In both cases the engine starts a new *timeline*, and drops everything
that it remembered of the database.
"""

import logging
from random import Random

from perdure._shared.errors import Unavailable
from perdure_server.store.database import Database

log = logging.getLogger("perdure.server")


class DatabaseHealth:
    def __init__(self, database: Database, random: Random) -> None:
        self._database = database
        self._random = random
        # True from a transaction that found the database unavailable until the next successful commit.
        self.in_outage = False
        # A random name for the period since the server's start or the last outage, failover or restore. Whatever was
        # learnt of the database under another name can't be trusted.
        self.timeline = self._new_name()
        # The value that `Database.timeline` had when the current timeline began.
        self._database_timeline = database.timeline
        # The time of the first commit since the server's start or its last downtime. None until that commit.
        self._awake_since: float | None = None

    @property
    def may_have_gone_back(self) -> bool:
        """Whether the database has reported a failover or a restore since the current timeline began."""
        return self._database.timeline != self._database_timeline

    def awake_since(self, now: float) -> float:
        """Return since when workers have been able to reach this server without a break."""
        return now if self._awake_since is None else min(self._awake_since, now)

    def note_downtime(self) -> None:
        self._awake_since = None

    def note_outage(self, error: Unavailable) -> None:
        if not self.in_outage:
            log.warning("%s", error)
        self.in_outage = True

    def note_commit(self, awake_since: float) -> None:
        if self.in_outage:
            log.info("the database is back")
        self._awake_since, self.in_outage = awake_since, False

    def start_new_timeline(self) -> None:
        self._database_timeline, self.timeline = self._database.timeline, self._new_name()
        self.note_downtime()

    def _new_name(self) -> str:
        return f"{self._random.getrandbits(48):012x}"

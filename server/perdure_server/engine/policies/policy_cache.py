"""Caches the policies, which every transaction needs and which seldom change."""

from sqlalchemy import Connection

from perdure_server.core.policies.rules import Policies
from perdure_server.store.database import STALE_SECONDS
from perdure_server.store.queries import policies


class PolicyCache:
    def __init__(self, *, shared: bool) -> None:
        self._shared = shared
        self._policies = Policies()
        self._rows: list[tuple[str, str, bytes]] = []
        self._read_at: float | None = None

    def get(self, connection: Connection, now: float) -> Policies:
        """Return all policies. On a shared database, they are read again once they are `STALE_SECONDS` old."""
        if self._read_at is None or (self._shared and not 0 <= now - self._read_at <= STALE_SECONDS):
            self._read_at = now
            if (rows := policies.load(connection)) != self._rows:
                self._policies, self._rows = Policies(rows), rows
        return self._policies

    def invalidate(self) -> None:
        self._read_at = None

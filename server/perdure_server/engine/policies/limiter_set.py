"""The limiters that one transaction has loaded.

On a shared database each limiter's row is locked until the commit. A row that another server has locked is skipped,
and not waited for.
"""

from collections.abc import Iterable, Sequence

from sqlalchemy import Connection

from perdure_server.core.policies.limiter import Limiter
from perdure_server.store import bulk, row_format, tables
from perdure_server.store.errors import Contended
from perdure_server.store.queries import policies
from perdure_server.store.queries.policies import LimiterKey


class LimiterSet:
    def __init__(self, connection: Connection, *, shared: bool) -> None:
        # The limiters that this transaction may change. All of them are written at its end.
        self.taken: dict[LimiterKey, Limiter] = {}
        # The limiters that another server has locked. None of them is in `taken`.
        self.locked: set[LimiterKey] = set()
        # The limiters in `taken` that have no state worth keeping, and whose rows will be deleted.
        self.to_delete: set[LimiterKey] = set()
        self._connection = connection
        self._shared = shared
        # The limiters in `taken` that have no row yet.
        self._new: set[LimiterKey] = set()

    def has_tried(self, key: LimiterKey) -> bool:
        return key in self.taken or key in self.locked

    def take(self, keys: Iterable[LimiterKey]) -> None:
        """Load and lock these limiters, creating those that do not exist.

        Each key ends up in `taken` or in `locked`.
        """
        wanted = {key for key in keys if not self.has_tried(key)}
        for limiter in policies.limiters(self._connection, wanted, "FOR UPDATE SKIP LOCKED"):
            self.taken[limiter.app, limiter.name] = limiter

        missing = wanted - self.taken.keys()
        if self._shared:
            self.locked.update(
                (limiter.app, limiter.name) for limiter in policies.limiters(self._connection, missing)
            )
        for key in missing - self.locked:
            self.taken[key] = Limiter(*key)
            self._new.add(key)

    def take_all(self, keys: Sequence[LimiterKey]) -> list[Limiter]:
        """Lock and return these limiters. Raise `Contended` if another server has locked any of them."""
        self.take(keys)
        if not self.locked.isdisjoint(keys):
            raise Contended
        return [self.taken[key] for key in keys]

    def writes(self) -> list[bulk.Write]:
        kept = {
            key: row_format.limiter_row(limiter)
            for key, limiter in self.taken.items()
            if key not in self.to_delete
        }
        return [
            bulk.upsert(tables.limiters, [row for key, row in kept.items() if key not in self._new]),
            # If another server has just created the same limiter, this insert fails, and the retry finds the row.
            bulk.insert(tables.limiters, [row for key, row in kept.items() if key in self._new]),
            bulk.delete(tables.limiters, list(self.to_delete - self._new)),
        ]

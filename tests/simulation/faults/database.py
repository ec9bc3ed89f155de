"""Replaces the server's `Database` with SQLite in memory, whose commits can fail and whose rows can appear locked."""

import sqlite3
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import sqlalchemy as sa

from perdure._shared.errors import Unavailable
from perdure_server.store import bulk, tables
from perdure_server.store.encryption.cipher import CIPHER, NO_ENCRYPTION, Cipher
from perdure_server.store.errors import Contended

_WATCHED = (
    tables.runs,
    tables.stages,
    tables.attempts,
    tables.payloads,
    tables.context,
    tables.signals,
    tables.receipts,
    tables.schedules,
    tables.ticks,
    tables.operations,
    tables.admission_queues,
    tables.watches,
    tables.entities,
)
_WATCHED_DELETES = (
    tables.runs,
    tables.stages,
    tables.schedules,
    tables.operations,
    tables.pieces,
    tables.admission_queues,
    tables.watches,
    tables.entities,
)
_LOCK_FAULTS = {
    tables.runs: "locked run",
    tables.limiters: "locked limiter",
    tables.admission_queues: "locked queue",
}
# In the list of written rows, a deleted row has this prefix before its table's name.
DELETED = "deleted from "


_ENCRYPTION = Cipher(["00000001"], SimpleNamespace(find=lambda _: bytes(32)))


class Crash(BaseException):
    """The server dies in the middle of a transaction."""


class FaultyDatabase:
    is_pooled = False
    timeline = None

    def __init__(self, timeline, faults, on_commit, *, shared):
        self.shared = shared
        self.connection, self._written = _shared_database()
        self._timeline = timeline
        self._faults = faults
        self._on_commit = on_commit
        self._select = bulk._select
        # When each simulated lock ends, by table and key. A lock stands for the open transaction of a frozen
        # server.
        self._locked_until = {}
        # `caller` names the server whose transaction is running, and `_cut_off` the servers whose connections are
        # broken.
        self.caller = None
        self._cut_off = set()

    @contextmanager
    def opened(self, *, is_encrypted=False):
        self.set_to({})
        self.connection.info[CIPHER] = _ENCRYPTION if is_encrypted else NO_ENCRYPTION
        with patch.object(bulk, "_select", self._select_unless_locked):
            yield

    @contextmanager
    def writing(self, *, wait_for_locks=True):
        if self.caller in self._cut_off:
            self._cut_off.remove(self.caller)
            raise Unavailable("the connection broke")

        occurs = self._faults.occurs
        self._written.clear()
        try:
            yield self.connection
            if occurs("contended"):
                raise Contended
            if occurs("failed commit"):
                raise Unavailable("the commit failed")
            if occurs("crash before commit"):
                raise Crash
        except BaseException:
            self.connection.rollback()
            raise

        self.connection.commit()
        self._on_commit(self._written)

        if occurs("ambiguous commit"):
            raise Unavailable("the connection broke during the commit")
        if occurs("crash after commit"):
            raise Crash

    @contextmanager
    def reading(self):
        try:
            yield self.connection
        finally:
            self.connection.rollback()

    def rows_written_by(self, action):
        """Call the action in a transaction that is rolled back, and return the rows that the action wrote."""
        self._written.clear()
        with self.reading() as connection:
            action(connection)
        return list(self._written)

    def snapshot(self):
        return {
            table: bulk.decrypted(
                self.connection,
                table,
                bulk.execute(self.connection, f"SELECT * FROM {table.name}", fetch=True),
            )
            for table in tables.metadata.tables.values()
        }

    def set_to(self, snapshot):
        """Replace the content of every table with the snapshot's.

        Return the inserted rows, in the form of a commit's rows.
        """
        self.connection.rollback()
        for table in tables.metadata.tables:
            bulk.execute(self.connection, f"DELETE FROM {table}")

        self._written.clear()
        bulk.write(self.connection, *(bulk.insert(table, rows) for table, rows in snapshot.items()))
        self.connection.commit()
        return self._written

    def fail_over(self, cut_off):
        self.timeline = object()
        self._cut_off = set(cut_off)

    def keys(self, table):
        columns = ", ".join(column.name for column in table.primary_key)
        return bulk.execute(
            self.connection, f"SELECT {columns} FROM {table.name} ORDER BY {columns}", fetch=True
        )

    def has_busy_runs(self, clock):
        return self.shared and bulk.execute(
            self.connection, f"SELECT 1 FROM {tables.runs.name} WHERE busy_until > ?", [clock], fetch=True
        )

    def tables_that_mention(self, run_id):
        """Return the tables that still have rows of the run.

        Ticks are left out, since a tick may name a deleted run. So are references to blobs, which expire first.
        """
        return [
            table.name
            for table in tables.metadata.tables.values()
            for column in table.primary_key
            if column.name in ("id", "run_id", "owner_id") and table is not tables.blob_references
            if self.connection.scalar(sa.select(column).where(column == run_id))
        ]

    def lock(self, table, key, seconds):
        self._locked_until[table, key] = self._timeline.now + seconds

    def _select_unless_locked(self, connection, table, keys, by, lock, *options):
        if lock and self._locked_until:
            free = [key for key in keys if self._locked_until.get((table, key), 0) <= self._timeline.now]
            if len(free) < len(keys):
                self._faults.count(_LOCK_FAULTS[table])
                if "SKIP LOCKED" not in lock:
                    raise Contended
            keys = free
        return self._select(connection, table, keys, by, lock, *options) if keys else []


@cache
def _shared_database():
    """Return the connection that all seeds share, and the list to which its triggers append each written row.

    Creating the tables costs as much as running a seed, so it is done once. The triggers let the checks see what
    a transaction really wrote, and not what the engine says it wrote.
    """
    written = []
    driver = sqlite3.connect(":memory:", isolation_level=None, cached_statements=1024)

    def note_written(name, *row):
        [row] = info.get(CIPHER, NO_ENCRYPTION).decrypt(
            tables.metadata.tables[name.removeprefix(DELETED)], [row]
        )
        written.append((name, *row))

    driver.create_function("note_written", -1, note_written)

    engine = sa.create_engine("sqlite://", creator=lambda: driver, poolclass=sa.StaticPool)
    sa.event.listen(engine, "begin", lambda _: driver.execute("BEGIN"))
    connection = engine.connect()
    info = connection.info
    tables.metadata.create_all(connection)
    connection.commit()

    for table in _WATCHED:
        _watch(driver, table, "INSERT")
        _watch(driver, table, "UPDATE")
    for table in _WATCHED_DELETES:
        _watch(driver, table, "DELETE")
    return connection, written


def _watch(driver, table, event):
    name, version = (DELETED + table.name, "OLD") if event == "DELETE" else (table.name, "NEW")
    row = ", ".join(f'{version}."{column.name}"' for column in table.columns)
    # Setting or clearing a run's busy mark updates its row but not its version, so the checks should not see it.
    changes = "WHEN NEW.version != OLD.version" if (table, event) == (tables.runs, "UPDATE") else ""
    driver.execute(
        f"CREATE TRIGGER {table.name}_{event} AFTER {event} ON {table.name} {changes} "
        f"BEGIN SELECT note_written('{name}', {row}); END"
    )

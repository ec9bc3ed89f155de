"""Keeps SQLite's write-ahead log short while views (long read transactions, as for the dashboard) overlap.

SQLite restarts its log only at a moment when no reader is using it, and overlapping views leave no such moment. So
once the log is too long, new views wait until the open views have ended and the log has been emptied. The commit
loop does not wait for the views.
"""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from threading import Condition, Lock

LIMIT_BYTES = 32 * 2**20

_EMPTYING_SECONDS = 0.5
_RETRY_SECONDS = 0.01


class WriteAheadLog:
    def __init__(self, database: Path) -> None:
        self._database = database
        self._file = Path(f"{database}-wal")
        # The size above which the next view empties the log. This is raised if the log could not be emptied.
        self._allowed_bytes = LIMIT_BYTES
        # A view holds this lock while it waits for the log to be emptied, which keeps new views from starting.
        self._entrance = Lock()
        self._views = 0
        self._view_ended = Condition()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Count a view as open for the length of the block, after emptying the log if it is too long.

        A thread must not nest these blocks, or it could wait for itself.
        """
        with self._entrance, self._view_ended:
            size = self._size()
            if size <= LIMIT_BYTES:
                self._allowed_bytes = LIMIT_BYTES
            elif size > self._allowed_bytes:
                self._view_ended.wait_for(lambda: self._views == 0)
                self._empty()
            self._views += 1
        try:
            yield
        finally:
            with self._view_ended:
                self._views -= 1
                self._view_ended.notify()

    def _size(self) -> int:
        try:
            return self._file.stat().st_size
        except FileNotFoundError:
            return 0

    def _empty(self) -> None:
        """Checkpoint and truncate the log.

        A busy writer prevents the truncation, but that writer then restarts the log and shortens the file itself.
        """
        deadline = time.monotonic() + _EMPTYING_SECONDS

        # With a timeout of zero, a checkpoint never holds the write lock while it waits for a reader.
        with suppress(sqlite3.Error), closing(sqlite3.connect(self._database, timeout=0)) as connection:
            connection.executescript("PRAGMA synchronous=FULL; PRAGMA fullfsync=ON")
            while True:
                # A passive checkpoint does not block the writer, so it does the copying before the truncation.
                [[is_busy, frames, copied]] = connection.execute("PRAGMA wal_checkpoint(PASSIVE)")
                if not is_busy and copied == frames:
                    connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
                if self._size() <= LIMIT_BYTES or time.monotonic() > deadline:
                    break
                time.sleep(_RETRY_SECONDS)

        # Another process, such as a backup, may still be reading. Try again only when the log has grown further.
        if (size := self._size()) > LIMIT_BYTES:
            self._allowed_bytes = size + LIMIT_BYTES

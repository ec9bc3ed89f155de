"""The command with which the reader of a stream waits for more."""

from typing import NamedTuple

from perdure._shared import limits
from perdure._shared.enums import RunStatus
from perdure_server.core.changes import Chunk
from perdure_server.core.model.stream_cursor import Cursor, checksum_without
from perdure_server.engine.commands.base import Command
from perdure_server.engine.transaction import Transaction
from perdure_server.engine.waiters import RUN_CHANGED

_MOST_CHUNKS, _MOST_LENGTH = 200, 8 * limits.KIB


class StreamUpdate(NamedTuple):
    """What has happened since the reader last found nothing to read."""

    status: RunStatus
    checksum: int
    # All the run's new chunks, if they are few and came in one transaction. Otherwise the reader must read the stream.
    chunks: list[Chunk] | None = None


class AwaitChunks(Command[StreamUpdate]):
    """Waits until the run has a new chunk in any of its streams, or has ended."""

    def __init__(self, app: str, run_id: str, cursor: Cursor) -> None:
        super().__init__(app)
        self.topics, self.watched_run = [(RUN_CHANGED, run_id)], run_id
        self._cursor = cursor

    def answer(self, txn: Transaction) -> StreamUpdate | None:
        run = txn.find_read_only(self.app, self.watched_run) or txn.get(self.app, self.watched_run)
        if self._cursor.is_idle_at(run.stream_checksum) and not run.status.is_terminal:
            return None

        new = txn.ctx.changes.chunks.get(run.id, [])
        is_complete = (
            self._cursor.is_idle_at(checksum_without(run.stream_checksum, new)) and run.operation is None
        )
        is_small = len(new) <= _MOST_CHUNKS and sum([len(each.json) for each in new]) <= _MOST_LENGTH
        has_reset = run.last_reset > run.last_offset - len(new)
        return StreamUpdate(
            run.status, run.stream_checksum, new if is_complete and is_small and not has_reset else None
        )

    def give_up(self) -> StreamUpdate:
        return StreamUpdate(RunStatus.RUNNING, 0)

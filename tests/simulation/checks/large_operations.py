"""Presents a large operation to the other checks as one commit, and checks that its pieces then write those rows."""

from functools import partial

from perdure_server.store import tables
from perdure_server.store.queries import operations
from tests.simulation.faults.database import DELETED
from tests.simulation.timeline import require

_OPERATION, _FINISHED, _APPLIED = (
    tables.operations.name,
    DELETED + tables.operations.name,
    DELETED + tables.pieces.name,
)
_OF_A_RUN = [
    each.name for each in (tables.runs, tables.stages, tables.attempts, tables.payloads, tables.signals)
]


class Pieces:
    def __init__(self, database, tally):
        self._database = database
        self._tally = tally
        # By the id of each committed operation: the rows that its pieces have yet to write, and the ids of its
        # runs.
        self._unwritten = {}
        self._runs = {}

    @property
    def are_pending(self):
        return bool(self._unwritten)

    def rows_of_whole_operations(self, written):
        """Return the rows that the other checks should see for this commit.

        The commit of a large operation counts as writing all of the operation's rows, and the later commit of a
        piece as writing none.
        """
        rows = _without_bookkeeping(written)
        applied = {row[1] for row in written if row[0] in (_APPLIED, _FINISHED)} & self._unwritten.keys()
        if applied:
            self._note_piece(*applied, rows, is_last=any(row[0] == _FINISHED for row in written))
            return []

        half_written = set().union(*self._runs.values())
        touched = {row[1] for row in rows if row[0] in _OF_A_RUN}
        require(not touched & half_written, "a half-written run was changed:", *(touched & half_written))
        return rows + self._pending_rows(written)

    def after_data_loss(self, written):
        self._unwritten, self._runs = {}, {}
        return _without_bookkeeping(written) + self._pending_rows(written)

    def _pending_rows(self, written):
        found = []
        for operation_id in [row[1] for row in written if row[0] == _OPERATION and row[2]]:
            rows = _without_bookkeeping(self._database.rows_written_by(partial(_apply_all, operation_id)))
            self._unwritten[operation_id] = list(rows)
            self._runs[operation_id] = {row[1] for row in rows if row[0] in _OF_A_RUN}
            self._tally["operations in pieces"] += 1
            found += rows
        return found

    def _note_piece(self, operation_id, rows, *, is_last):
        unwritten = self._unwritten[operation_id]
        require(rows == unwritten[: len(rows)], "a piece wrote other rows than were committed:", operation_id)
        del unwritten[: len(rows)]
        if is_last:
            require(not unwritten, "an operation ended with rows unwritten:", operation_id)
            del self._unwritten[operation_id], self._runs[operation_id]


def _apply_all(operation_id, connection):
    while operations.apply_next(connection, operation_id, 0):
        pass


def _without_bookkeeping(written):
    return [row for row in written if row[0] not in (_OPERATION, _FINISHED, _APPLIED)]

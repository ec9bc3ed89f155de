"""Deletes rows that are no longer visible, a bounded amount at a time.

A run can have too many rows to delete in one transaction. So deleting a run removes only the run's own row and labels,
which hides it at once, and adds a *mark* to the `cleanups` table. Later transactions delete the contents of marked
runs. A deleted entity's state is marked in the same way. A workflow that continues as new adds a mark too, for the log
lines and signals that it no longer needs.
"""

from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from perdure_server.core.changes import LogTrim
from perdure_server.store import bulk, tables

# A row of `cleanups` with this position asks for all the contents of a deleted run to be deleted.
_WHOLE_RUN = -1
_MARKS_AT_ONCE = 100
# Deleting a row costs `_ROW_COST` plus its bytes divided by `_BYTES_SHARE`, in the units of `Changes.cost`.
_ROW_COST, _BYTES_SHARE = 768, 4

# The tables of a run's contents, other than `masks`. Each table is listed with its columns that can be large.
_CONTENTS = {
    tables.stages: ("state", "spec"),
    tables.payloads: ("json",),
    tables.attempts: ("error",),
    tables.signals: (),
    tables.joined_starts: (),
    tables.context: ("json",),
    tables.logs: ("message",),
    tables.chunks: ("json",),
}


def of_deleted_runs(run_ids: Iterable[str], now: float) -> bulk.Write:
    return of_trims((LogTrim(run_id, _WHOLE_RUN, 0, 0, "", "") for run_id in run_ids), now)


def of_trims(trims: Iterable[LogTrim], now: float) -> bulk.Write:
    return bulk.upsert(tables.cleanups, [(*trim, now) for trim in trims])


def clean(connection: Connection, budget: int, now: float) -> bool:
    """Delete rows up to a total cost of about `budget`. Return whether there may be more to delete."""
    # Take the newest marks first, so that a small run is removed at once even while a large one is being deleted.
    query = sa.select(tables.cleanups).order_by(tables.cleanups.c.marked_at.desc()).limit(_MARKS_AT_ONCE)
    marks = [LogTrim(*row[:-1]) for row in connection.execute(query.with_for_update(skip_locked=True))]
    deleted = [mark for mark in marks if mark.position == _WHOLE_RUN]
    cleanup, done = _Cleanup(connection, budget), []

    if deleted and cleanup.empty_runs([mark.run_id for mark in deleted]):
        done += deleted
    done += [mark for mark in marks if mark.position != _WHOLE_RUN and cleanup.trim(mark)]

    bulk.write(connection, bulk.delete(tables.cleanups, [mark[:2] for mark in done]))
    bulk.write(connection, of_deleted_runs(cleanup.freed_sources, now))
    return len(done) < len(marks) or len(marks) == _MARKS_AT_ONCE or bool(cleanup.freed_sources)


class _Cleanup:
    """Deletes rows within one budget. Each method returns True if it finished before the budget ran out."""

    def __init__(self, connection: Connection, budget: int) -> None:
        # Deleted runs whose masks were kept only because a run that is now being emptied referred to them.
        self.freed_sources: set[str] = set()
        self._connection = connection
        self._budget = budget

    def empty_runs(self, run_ids: list[str]) -> bool:
        for table, large in _CONTENTS.items():
            if not self._delete(table, large, table.c.run_id.in_(run_ids)):
                return False
        return self._end_blob_references(run_ids) and self._delete_masks(run_ids)

    def trim(self, trim: LogTrim) -> bool:
        log, stage = tables.logs.c, tables.stages.c
        own = sa.and_(log.position == trim.position, log.id < trim.before_id)
        of_deleted_stages = sa.and_(
            log.position >= trim.from_position,
            log.position < trim.to_position,
            # Log lines that the first release wrote have no lineage.
            log.lineage.startswith(trim.lineage) | (log.lineage == ""),
            ~sa.exists().where(stage.run_id == log.run_id, stage.position == log.position),
        )
        # Also delete, in every run, the signals whose waits `continue_as_new` has deleted. A signal with an id keeps
        # its row, by which a repeat is recognised.
        spent = sa.and_(tables.signals.c.spent_at.is_not(None), tables.signals.c.id.is_(None))
        return self._delete(tables.signals, (), spent) and all(
            self._delete(tables.logs, ("message",), sa.and_(log.run_id == trim.run_id, lines))
            for lines in (own, of_deleted_stages)
        )

    def _end_blob_references(self, run_ids: list[str]) -> bool:
        """Make the references expire. See `blob_references.py`."""
        table = tables.blob_references
        query = sa.select(*table.primary_key).where(
            table.c.owner_id.in_(run_ids), table.c.expires_at.is_distinct_from(0)
        )
        found = [(*row, 0) for row in self._connection.execute(query.limit(self._budget // _ROW_COST + 1))]
        bulk.write(self._connection, bulk.upsert(table, found))
        self._budget -= len(found) * _ROW_COST
        return self._budget > 0

    def _delete_masks(self, run_ids: list[str]) -> bool:
        """Delete the stored secrets of these runs, except for a run whose secrets another run has inherited."""
        connection, mask = self._connection, tables.masks.c
        referenced = bulk.first_rows(
            connection, tables.masks, ("source_id",), [(each,) for each in run_ids], ("run_id",)
        )
        is_unreferenced = mask.run_id.in_(set(run_ids) - {source_id for source_id, _ in referenced})

        is_alive = sa.exists().where(tables.runs.c.id == mask.source_id) | sa.exists().where(
            tables.entities.c.state_id == mask.source_id
        )
        sources = sa.select(mask.source_id).where(is_unreferenced, mask.source_id.is_not(None), ~is_alive)
        self.freed_sources.update(connection.scalars(sources))
        return self._delete(tables.masks, ("secret",), is_unreferenced)

    def _delete(self, table: sa.Table, large: tuple[str, ...], condition: Any) -> bool:
        if self._budget <= 0:
            return False

        max_rows = self._budget // _ROW_COST + 1
        size = " + ".join(bulk.size_sql(self._connection, f"{table.name}.{name}") for name in large) or "0"
        query: sa.Select[Any] = sa.select(*table.primary_key, sa.literal_column(size)).where(condition)
        keys = []
        # SQLite reads a whole value to find its size, so fetch rows one by one and stop when the budget is used up.
        with self._connection.execute(query.limit(max_rows)) as found:
            for row in found:
                keys.append(row[:-1])
                self._budget -= _ROW_COST + row[-1] // _BYTES_SHARE
                if self._budget <= 0:
                    break

        bulk.write(self._connection, bulk.delete(table, keys))
        return self._budget > 0

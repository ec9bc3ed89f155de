"""Reads runs with their contents, and their ended attempts."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from operator import attrgetter

import sqlalchemy as sa
from sqlalchemy import Connection

from perdure_server.core import hints
from perdure_server.core.changes import AttemptKey, EndedAttempt
from perdure_server.core.coordination.store import EarlierStart
from perdure_server.core.model.run import Context, Run
from perdure_server.core.model.stage import STAGE_BYTES, Stage
from perdure_server.core.model.unread_signals import CallState, Signal
from perdure_server.store import bulk, inline, row_format, tables
from perdure_server.store.errors import Damaged

_stage, _signal = tables.stages.c, tables.signals.c
_STAGES_PER_PAGE = 5_000
_STAGES_AFTER = (
    sa.select(tables.stages)
    .where(_stage.run_id == sa.bindparam("run_id"), _stage.position > sa.bindparam("after"))
    .order_by(_stage.position)
    .limit(_STAGES_PER_PAGE)
)
_CHANGED = sa.select(tables.stages).where(
    _stage.run_id == sa.bindparam("run_id"), _stage.version > sa.bindparam("version")
)
_CHANGED_STAGES = sa.union_all(
    _CHANGED.where(sa.text(f"position < {tables.FIRST_INDEXED_POSITION}")),
    _CHANGED.where(sa.text(f"position >= {tables.FIRST_INDEXED_POSITION}")),
).limit(sa.bindparam("limit"))
_CHANGED_SIGNALS = (
    sa.select(tables.signals)
    .where(_signal.run_id == sa.bindparam("run_id"), _signal.version > sa.bindparam("version"))
    .limit(sa.bindparam("limit"))
)


def runs(connection: Connection, run_ids: Iterable[str], lock: str = "") -> list[Run]:
    """Return the runs that exist, without their stages or context.

    Locks are taken in order of id, so that servers can't deadlock. Malformed ids are left out of the query, because
    the database may reject their characters.
    """
    keys = [(run_id,) for run_id in sorted(run_ids) if run_id.isalnum()]
    return [to_run(connection, row) for row in bulk.select_stored(connection, tables.runs, keys, lock)]


def to_run(connection: Connection, stored: row_format.Row) -> Run:
    """Decode a run's stored row. If the row is damaged, the run has `damage` set, so that other runs are unaffected."""
    try:
        return row_format.to_run(*bulk.decrypted(connection, tables.runs, [stored]))
    except Damaged as error:
        return row_format.to_damaged_run(stored, str(error))


def earlier_starts(
    connection: Connection, keys: Collection[tuple[str, str]]
) -> dict[tuple[str, str], EarlierStart]:
    """Return the starts that had these pairs of application and idempotency key, and whose runs still exist."""
    by = ("app", "idempotency_key")
    found = {
        (run.app, run.idempotency_key or ""): (run.id, run.fingerprint or "")
        for run in (
            to_run(connection, row) for row in bulk.select_stored(connection, tables.runs, list(keys), by=by)
        )
    }
    if joined := bulk.select(
        connection, tables.joined_starts, [key for key in keys if key not in found], by=by
    ):
        existing = {run.id for run in runs(connection, {row[0] for row in joined})}
        found |= {(app, key): (run_id, hashed) for run_id, key, app, hashed in joined if run_id in existing}
    return {key: EarlierStart(*key, *start) for key, start in found.items()}


def stage(connection: Connection, run_id: str, position: int) -> Stage:
    (row,) = bulk.select(connection, tables.stages, [(run_id, position)])
    return row_format.to_stage(row)


def fill(connection: Connection, runs_to_fill: Collection[Run]) -> None:
    """Read the stages, unread signals and context of these runs into the runs."""
    found: dict[str, list[Stage]] = defaultdict(list)
    small = [(run.id,) for run in runs_to_fill if run.stage_count <= _STAGES_PER_PAGE]
    large = (_stage_rows(connection, run.id) for run in runs_to_fill if run.stage_count > _STAGES_PER_PAGE)
    for row in chain(bulk.select(connection, tables.stages, small), *large):
        found[row[0]].append(row_format.to_stage(row))

    for run in runs_to_fill:
        run.index(sorted(found[run.id], key=attrgetter("position")))
        run.stage_bytes = sum([STAGE_BYTES + stage.size for stage in found[run.id]])
    _fill_unread(connection, runs_to_fill)
    _fill_open_calls(connection, runs_to_fill)
    fill_context(connection, runs_to_fill)


def _stage_rows(connection: Connection, run_id: str) -> Iterator[row_format.Row]:
    """Yield a run's stage rows.

    The rows are read a page at a time, since having them all in memory beside their stages would double the memory
    needed.
    """
    after = -1
    while page := bulk.read(connection, tables.stages, _STAGES_AFTER, {"run_id": run_id, "after": after}):
        yield from page
        after = page[-1][1]


def _fill_unread(connection: Connection, runs: Collection[Run]) -> None:
    by_id = {run.id: run for run in runs if run.unread_count}
    found = bulk.select(connection, tables.signals, [(run_id,) for run_id in by_id], only="unread")
    for run_id, *columns in found:
        if (signal := Signal(*columns)).refusal is None:
            by_id[run_id].unread.add(signal)


def _fill_open_calls(connection: Connection, runs: Collection[Run]) -> None:
    by_id = {run.id: run for run in runs if run.open_call_count}
    keys = [(run_id,) for run_id in by_id]
    found = bulk.select(
        connection, tables.signals, keys, only=tables.IS_OPEN_CALL, columns=("run_id", "number")
    )
    for run_id, number in found:
        by_id[run_id].open_calls.add(number)


def fill_context(connection: Connection, runs: Collection[Run]) -> None:
    """Replace the context of each run with its stored values and secrets."""
    by_id = {run.id: run for run in runs if run.context_size}
    for run in runs:
        run.context = Context()

    found = bulk.select(connection, tables.context, [(run_id,) for run_id in by_id])
    for run_id, key, secret, text, hinted in found:
        context = by_id[run_id].context
        (context.secrets if secret else context.values)[key] = hints.attach(text, hinted)


def catch_up(connection: Connection, run: Run, fresh: Run, max_rows: int) -> int | None:
    """Update the cached `run` with the rows that another server has changed, and return the number of those rows.

    `fresh` is the run's current row. If more than `max_rows` rows have changed, change nothing and return None.
    """
    since = {"run_id": run.id, "version": run.version, "limit": max_rows + 1}
    stage_rows = bulk.read(connection, tables.stages, _CHANGED_STAGES, since)
    signal_rows = bulk.read(connection, tables.signals, _CHANGED_SIGNALS, since) if fresh.signal_count else []
    if len(stage_rows) + len(signal_rows) > max_rows:
        return None

    added = []
    for stage in sorted(map(row_format.to_stage, stage_rows), key=attrgetter("position")):
        if stage.position in run.stages:
            row_format.refresh_stage(run.stages[stage.position], stage)
            stage.kind.index(run, stage)
            # A step can settle without changing its workflow's row, if its outcome has to wait for its entry. The
            # workflow's cached list of such outcomes would then lack it.
            if stage.step is not None and (workflow := run.parent_of(stage)) is not None:
                workflow.clear_caches()
        else:
            added.append(stage)
    run.index(added)

    for signal in (Signal(*row[1:]) for row in signal_rows):
        run.unread.take(signal.number)
        if signal.unread and signal.refusal is None:
            run.unread.add(signal)
        (run.open_calls.add if signal.call == CallState.OPEN else run.open_calls.discard)(signal.number)

    has_new_context = fresh.context_changed_in > run.version
    row_format.refresh_run(run, fresh)
    if has_new_context:
        fill_context(connection, [run])
    return len(stage_rows) + len(signal_rows)


def attempts(connection: Connection, keys: Collection[AttemptKey]) -> dict[AttemptKey, EndedAttempt]:
    found = dict(inline.attempts(connection, keys))
    for row in bulk.select(connection, tables.attempts, [key for key in keys if key not in found]):
        found[row[0], row[1], row[2]] = row_format.to_attempt(row)
    return found

"""Writes what a batch of decisions changed, with one statement per table."""

from collections import defaultdict
from collections.abc import Sequence

import sqlalchemy as sa
from sqlalchemy import Connection

from perdure_server.core.model import Run
from perdure_server.core.moment import Changes, Payload
from perdure_server.store import bulk, rows, tables
from perdure_server.store.reads import Receipt

_DELETE_CONTEXT_KEY = sa.delete(tables.context).where(
    tables.context.c.run_id == sa.bindparam("of_run"), tables.context.c.key == sa.bindparam("of_key")
)


def _of_stage(table: sa.Table) -> sa.Delete:
    return sa.delete(table).where(
        table.c.run_id == sa.bindparam("of_run"), table.c.position == sa.bindparam("at")
    )


_DROP_STAGE = [
    _of_stage(tables.stages),
    _of_stage(tables.attempts),
    _of_stage(tables.payloads).where(tables.payloads.c.kind != Payload.SIGNAL.value),
]


def write(connection: Connection, changes: Changes, receipts: Sequence[Receipt]) -> None:
    run_rows: dict[bool, list[rows.Row]] = {True: [], False: []}
    label_rows = []
    for run in changes.runs.values():
        is_new = run.version == 0
        run.version += 1
        run_rows[is_new or run.status is run.stored_status].append(rows.run_row(run, is_new))
        run.stored_status = run.status
        if is_new and run.labels:
            label_rows += [(run.app, "run", key, value, run.id) for key, value in run.labels.items()]

    for line in changes.logs:
        label_rows += [(line.app, "log", key, value, line.id) for key, value in line.labels.items()]

    stage_rows = [
        rows.stage_row(run, stage, stage in changes.new_stages) for stage, run in changes.stages.items()
    ]

    # SQLite rewrites the indexes of every column that is set, even to the value that it has.
    bulk.upsert(connection, tables.runs, run_rows[True], leave="status")
    bulk.upsert(connection, tables.runs, run_rows[False])
    bulk.upsert(connection, tables.stages, stage_rows)
    bulk.upsert(connection, tables.payloads, [(*key, text) for key, text in changes.payloads.items()])
    bulk.upsert(connection, tables.attempts, [rows.attempt_row(each) for each in changes.attempts.values()])
    if changes.signals:
        bulk.upsert(
            connection,
            tables.signals,
            [rows.signal_row(key[0], each) for key, each in changes.signals.items()],
        )
    if changes.masks or changes.inherited_masks:
        _write_masks(connection, changes)
    if changes.logs:
        bulk.insert(connection, tables.logs, [rows.log_row(line) for line in changes.logs])
    bulk.insert(connection, tables.labels, label_rows)
    # If another server has just answered the same request, this fails, and the retry finds its receipt.
    bulk.insert(connection, tables.receipts, receipts)
    if changes.context_keys:
        _write_context(connection, changes)
    if changes.dropped_stages or changes.dropped_attempts:
        _drop(connection, changes)
    for run in changes.deleted_runs.values():
        _delete(connection, run)


def _write_masks(connection: Connection, changes: Changes) -> None:
    bulk.upsert(connection, tables.masks, [rows.mask_row(*mask) for mask in changes.masks])

    givers = sorted({(giver,) for _, giver in changes.inherited_masks})
    masks = defaultdict(list)
    for giver, digest, secret in bulk.select(connection, tables.masks, givers):
        masks[giver].append((digest, secret))
    bulk.upsert(
        connection,
        tables.masks,
        [(heir, *mask) for heir, giver in changes.inherited_masks for mask in masks[giver]],
    )


def _drop(connection: Connection, changes: Changes) -> None:
    if changes.dropped_stages:
        keys = [{"of_run": run_id, "at": position} for run_id, position in changes.dropped_stages]
        for statement in _DROP_STAGE:
            connection.execute(statement, keys)

    attempt = tables.attempts.c
    for run_id, position, number in changes.dropped_attempts:
        of_stage = sa.delete(tables.attempts).where(attempt.run_id == run_id, attempt.position == position)
        connection.execute(of_stage.where(attempt.number <= number))


def _delete(connection: Connection, run: Run) -> None:
    for table in (
        tables.stages,
        tables.payloads,
        tables.attempts,
        tables.signals,
        tables.context,
        tables.masks,
    ):
        connection.execute(sa.delete(table).where(table.c.run_id == run.id))
    connection.execute(sa.delete(tables.logs).filter_by(app=run.app, run_id=run.id))

    for key, value in run.labels.items():
        label = {"app": run.app, "kind": "run", "key": key, "value": value, "owner_id": run.id}
        connection.execute(sa.delete(tables.labels).filter_by(**label))
    connection.execute(sa.delete(tables.runs).filter_by(id=run.id))


def _write_context(connection: Connection, changes: Changes) -> None:
    kept: list[rows.Row] = []
    deleted = []
    for run_id, key in changes.context_keys:
        context = changes.runs[run_id].context
        if key in context.secrets:
            kept.append((run_id, key, True, context.secrets[key]))
        elif key in context.values:
            kept.append((run_id, key, False, context.values[key]))
        else:
            deleted.append({"of_run": run_id, "of_key": key})

    bulk.upsert(connection, tables.context, kept)
    if deleted:
        connection.execute(_DELETE_CONTEXT_KEY, deleted)

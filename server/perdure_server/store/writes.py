"""Writes what a batch of decisions changed, with a statement or two for each table."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import sqlalchemy as sa
from sqlalchemy import Connection

from perdure._enums import RunStatus
from perdure_server.core.model import Run
from perdure_server.core.moment import Changes, Payload
from perdure_server.store import bulk, rows, tables
from perdure_server.store.reads import Receipt

_OF_A_RUN = (tables.stages, tables.payloads, tables.attempts, tables.signals, tables.context, tables.masks)


def write(connection: Connection, changes: Changes, receipts: Sequence[Receipt]) -> None:
    _write_runs(connection, changes.runs.values())
    stage_rows = [
        rows.stage_row(run, stage, stage in changes.new_stages) for stage, run in changes.stages.items()
    ]
    bulk.upsert(connection, tables.stages, stage_rows)
    bulk.upsert(connection, tables.payloads, [(*key, text) for key, text in changes.payloads.items()])
    bulk.upsert(connection, tables.attempts, list(map(rows.attempt_row, changes.attempts.values())))
    # If another server has just answered the same request, this fails, and the retry finds its receipt.
    bulk.insert(connection, tables.receipts, receipts)

    if changes.signals:
        bulk.upsert(
            connection,
            tables.signals,
            [rows.signal_row(key[0], each) for key, each in changes.signals.items()],
        )
    if changes.masks or changes.inherited_masks:
        _write_masks(connection, changes)
    if changes.logs:
        _write_logs(connection, changes)
    if changes.context_keys:
        _write_context(connection, changes)
    if changes.dropped_stages or changes.dropped_attempts:
        _drop(connection, changes)
    if changes.deleted_runs:
        _delete(connection, changes.deleted_runs.values())


def _write_runs(connection: Connection, runs: Collection[Run]) -> None:
    same_status, other_status = [], []
    old_labels, new_labels = [], []

    for run in runs:
        is_new = run.stored_status is None
        run.version += 1
        if is_new or run.status is run.stored_status:
            same_status.append(rows.run_row(run, is_new))
        else:
            other_status.append(rows.run_row(run, is_new))

        if run.labels and run.status is not run.stored_status:
            old_labels += _label_rows(run, run.stored_status)
            new_labels += _label_rows(run, run.status)
        run.stored_status = run.status

    # SQLite rewrites the indexes of every column that is set, even to the value that it has.
    bulk.upsert(connection, tables.runs, same_status, leave="status")
    bulk.upsert(connection, tables.runs, other_status)
    bulk.delete(connection, tables.labels, old_labels)
    bulk.insert(connection, tables.labels, new_labels)


def _label_rows(run: Run, status: RunStatus | None) -> list[rows.Row]:
    return (
        [(run.app, status.value, key, value, run.id) for key, value in run.labels.items()] if status else []
    )


def _write_logs(connection: Connection, changes: Changes) -> None:
    bulk.insert(connection, tables.logs, [rows.log_row(line) for line in changes.logs])
    labels = [(line.app, "log", *label, line.id) for line in changes.logs for label in line.labels.items()]
    bulk.insert(connection, tables.labels, labels)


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
            deleted.append((run_id, key))

    bulk.upsert(connection, tables.context, kept)
    bulk.delete(connection, tables.context, deleted)


def _drop(connection: Connection, changes: Changes) -> None:
    kinds = [kind.value for kind in Payload if kind is not Payload.SIGNAL]
    bulk.delete(connection, tables.stages, changes.dropped_stages)
    bulk.delete(connection, tables.attempts, changes.dropped_stages)
    bulk.delete(
        connection, tables.payloads, [(*key, kind) for key in changes.dropped_stages for kind in kinds]
    )

    attempt = tables.attempts.c
    for run_id, position, number in changes.dropped_attempts:
        of_stage = sa.delete(tables.attempts).where(attempt.run_id == run_id, attempt.position == position)
        connection.execute(of_stage.where(attempt.number <= number))


def _delete(connection: Connection, runs: Collection[Run]) -> None:
    for table in (*_OF_A_RUN, tables.runs):
        bulk.delete(connection, table, [(run.id,) for run in runs])
    bulk.delete(connection, tables.logs, [(run.app, run.id) for run in runs])
    bulk.delete(connection, tables.labels, [row for run in runs for row in _label_rows(run, run.status)])

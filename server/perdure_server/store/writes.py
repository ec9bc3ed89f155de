"""Writes what a batch of decisions changed, with a statement or two for each table."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import sqlalchemy as sa
from sqlalchemy import Connection

from perdure._enums import RunStatus
from perdure_server.core import hints
from perdure_server.core.model import Run
from perdure_server.core.moment import Changes, Payload
from perdure_server.store import bulk, rows, tables
from perdure_server.store.reads import Receipt

_OF_A_RUN = (tables.stages, tables.payloads, tables.attempts, tables.signals, tables.context, tables.masks)


def write(
    connection: Connection, changes: Changes, receipts: Sequence[Receipt], others: list[bulk.Write]
) -> None:
    writes = others + _runs(changes.runs.values())
    stage_rows = [
        rows.stage_row(run, stage, stage in changes.new_stages) for stage, run in changes.stages.items()
    ]
    writes += [
        bulk.upsert(tables.stages, stage_rows),
        bulk.upsert(
            tables.payloads, [(*key, text, hints.of(text) or None) for key, text in changes.payloads.items()]
        ),
        bulk.upsert(tables.attempts, list(map(rows.attempt_row, changes.attempts.values()))),
        # If another server has just answered the same request, this fails, and the retry finds its receipt.
        bulk.insert(tables.receipts, receipts),
    ]

    if changes.signals:
        signal_rows = [rows.signal_row(key[0], each) for key, each in changes.signals.items()]
        writes.append(bulk.upsert(tables.signals, signal_rows))
    if changes.masks:
        writes.append(bulk.upsert(tables.masks, [rows.mask_row(*mask) for mask in changes.masks]))
    if changes.logs:
        writes += _logs(changes)
    if changes.context_keys:
        writes += _context(changes)
    bulk.write(connection, *writes)

    # These may touch rows that were just written.
    if changes.inherited_masks:
        _inherit_masks(connection, changes)
    if changes.dropped_stages or changes.dropped_attempts:
        _drop(connection, changes)
    if changes.deleted_runs:
        _delete(connection, changes.deleted_runs.values())


def _runs(runs: Collection[Run]) -> list[bulk.Write]:
    same_status, other_status = [], []
    old_labels, new_labels = [], []

    for run in runs:
        is_new = run.stored_status is None
        run.version += 1
        if is_new or (run.status is run.stored_status and run.ended_at is None):
            same_status.append(rows.run_row(run, is_new))
        else:
            other_status.append(rows.run_row(run, is_new))

        if run.labels and run.status is not run.stored_status:
            old_labels += _label_rows(run, run.stored_status)
            new_labels += _label_rows(run, run.status)
        run.stored_status = run.status

    # SQLite rewrites the indexes of every column that is set, even to the value that it has.
    writes = [
        bulk.upsert(tables.runs, same_status, leave=("status", "ended_at", "failed_handler", "failed_code")),
        bulk.upsert(tables.runs, other_status),
    ]
    if new_labels:
        writes += [bulk.delete(tables.labels, old_labels), bulk.insert(tables.labels, new_labels)]
    return writes


def _label_rows(run: Run, status: RunStatus | None) -> list[rows.Row]:
    return (
        [(run.app, status.value, key, value, run.id) for key, value in run.labels.items()] if status else []
    )


def _logs(changes: Changes) -> list[bulk.Write]:
    labels = [(line.app, "log", *label, line.id) for line in changes.logs for label in line.labels.items()]
    return [
        bulk.insert(tables.logs, list(map(rows.log_row, changes.logs))),
        bulk.insert(tables.labels, labels),
    ]


def _context(changes: Changes) -> list[bulk.Write]:
    kept: list[rows.Row] = []
    deleted = []
    for run_id, key in changes.context_keys:
        context = changes.runs[run_id].context
        if key in context.secrets:
            kept.append((run_id, key, True, context.secrets[key], hints.of(context.secrets[key]) or None))
        elif key in context.values:
            kept.append((run_id, key, False, context.values[key], hints.of(context.values[key]) or None))
        else:
            deleted.append((run_id, key))
    return [bulk.upsert(tables.context, kept), bulk.delete(tables.context, deleted)]


def _inherit_masks(connection: Connection, changes: Changes) -> None:
    givers = sorted({(giver,) for _, giver in changes.inherited_masks})
    masks = defaultdict(list)
    for giver, digest, secret in bulk.select(connection, tables.masks, givers):
        masks[giver].append((digest, secret))

    inherited = [(heir, *mask) for heir, giver in changes.inherited_masks for mask in masks[giver]]
    bulk.write(connection, bulk.upsert(tables.masks, inherited))


def _drop(connection: Connection, changes: Changes) -> None:
    kinds = [kind.value for kind in Payload if kind is not Payload.SIGNAL]
    bulk.write(
        connection,
        bulk.delete(tables.stages, changes.dropped_stages),
        bulk.delete(tables.attempts, changes.dropped_stages),
        bulk.delete(tables.payloads, [(*key, kind) for key in changes.dropped_stages for kind in kinds]),
    )

    attempt = tables.attempts.c
    for run_id, position, number in changes.dropped_attempts:
        of_stage = sa.delete(tables.attempts).where(attempt.run_id == run_id, attempt.position == position)
        connection.execute(of_stage.where(attempt.number <= number))


def _delete(connection: Connection, runs: Collection[Run]) -> None:
    bulk.write(
        connection,
        *(bulk.delete(table, [(run.id,) for run in runs]) for table in (*_OF_A_RUN, tables.runs)),
        bulk.delete(tables.logs, [(run.app, run.id) for run in runs]),
        bulk.delete(tables.labels, [row for run in runs for row in _label_rows(run, run.status)]),
    )

"""Turns the `Changes` of a transaction into bulk writes, a few for each table.

The writes come in three groups: the runs' own rows, the runs' contents, and the removals. The removals must be made
last, in a separate call of `bulk.write`, because they may touch rows that the other groups write.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import TypeVar

from perdure._shared.enums import RunStatus
from perdure_server.core import hints
from perdure_server.core.changes import Changes
from perdure_server.core.model.run import Run
from perdure_server.core.payloads import Payload, PayloadKey
from perdure_server.store import bulk, row_format, tables
from perdure_server.store.inline import Inliner
from perdure_server.store.queries import cleanups

Item = TypeVar("Item")

# Rows are built lazily in groups of this size, so that a large operation never has all of its rows in memory.
_ROWS_AT_ONCE = 1_024
_SET_WITH_STATUS = (
    "status",
    "ended_at",
    "failed_handler",
    "failed_code",
    "failed_step",
    "failed_type",
    "failed_place",
)
_OF_NO_STAGE = (
    Payload.SIGNAL,
    Payload.SNAPSHOT,
    Payload.STATE,
    Payload.NEW_STATE,
    Payload.ANSWER,
    Payload.SEGMENT,
)
_KINDS_OF_A_STAGE = [kind.value for kind in Payload if kind not in _OF_NO_STAGE]


def finalize(changes: Changes) -> None:
    """Give each changed run its next version and its new size. Call this once, before building any writes."""
    for run in changes.runs.values():
        run.version += 1
    for stage, run in changes.stages.items():
        size = stage.measure()
        run.stage_bytes += size - stage.size
        stage.size = size


def of_contents(changes: Changes) -> Iterator[bulk.Write]:
    """Yield the writes for everything inside the runs, except masks and copied payloads, which need database reads."""
    new, inliner = changes.new_stages, Inliner(changes)
    for some in in_groups(changes.stages.items()):
        rows = [
            row_format.stage_row(run, stage, stage in new, inliner.take(run.id, stage.position))
            for stage, run in some
        ]
        yield bulk.upsert(tables.stages, rows)
    if inliner.payloads:
        yield of_payloads(inliner.payloads)
    if inliner.attempts:
        yield bulk.upsert(tables.attempts, list(map(row_format.attempt_row, inliner.attempts.values())))

    if changes.signals:
        signals = changes.signals.items()
        yield bulk.upsert(
            tables.signals, [row_format.signal_row(changes.runs[key[0]], each) for key, each in signals]
        )
    if changes.logs:
        yield from _logs(changes)
    for some_chunks in in_groups(chain.from_iterable(changes.chunks.values())):
        yield bulk.insert(tables.chunks, some_chunks)
    if changes.context_keys:
        yield from _context(changes)
    if changes.entities:
        yield bulk.upsert(tables.entities, list(changes.entities.values()))
    if changes.watches:
        watches = [each for of_target in changes.watches.values() for each in of_target.items()]
        yield bulk.upsert(tables.watches, [watch for watch, exists in watches if exists])
        yield bulk.delete(tables.watches, [watch for watch, exists in watches if not exists])


def of_payloads(payloads: Mapping[PayloadKey, str]) -> bulk.Write:
    return bulk.upsert(
        tables.payloads, [(*key, text, hints.of(text) or None) for key, text in payloads.items()]
    )


def removals(changes: Changes, now: float) -> Iterator[bulk.Write]:
    if changes.dropped_stages:
        yield bulk.delete(tables.stages, list(changes.dropped_stages))
        yield bulk.delete(tables.attempts, list(changes.dropped_stages))
    for sizes, kinds in _dropped_by_kind(changes):
        if sizes:
            yield from _payload_deletions(sizes, kinds)
    if changes.dropped_attempts:
        yield bulk.delete_up_to(tables.attempts, changes.dropped_attempts)

    if changes.trims:
        yield cleanups.of_trims(changes.trims.values(), now)
    if deleted := changes.deleted_runs:
        yield bulk.delete(tables.runs, [(run_id,) for run_id in deleted])
        yield bulk.delete(
            tables.labels,
            [row for run in deleted.values() for row in _label_rows(run, run.status, run.current_labels)],
        )
    if deleted or changes.dropped_states:
        yield cleanups.of_deleted_runs([*deleted, *changes.dropped_states], now)


def dropped_payloads(changes: Changes) -> Iterator[PayloadKey]:
    return ((*key, kind) for sizes, kinds in _dropped_by_kind(changes) for key in sizes for kind in kinds)


def _dropped_by_kind(changes: Changes) -> list[tuple[Mapping[tuple[str, int], int], list[int]]]:
    return [
        (changes.dropped_stages, _KINDS_OF_A_STAGE),
        (changes.dropped_signals, [Payload.SIGNAL.value]),
        (changes.dropped_snapshots, [Payload.SNAPSHOT.value]),
        (changes.dropped_segments, [Payload.SEGMENT.value]),
        (changes.dropped_new_states, [Payload.NEW_STATE.value]),
    ]


def in_groups(items: Iterable[Item]) -> Iterator[list[Item]]:
    iterator = iter(items)
    while group := list(islice(iterator, _ROWS_AT_ONCE)):
        yield group


def of_runs(runs: Collection[Run]) -> list[bulk.Write]:
    """Return the writes of the runs' own rows and labels, and update each run's `stored_status` to match."""
    same_status, other_status = [], []
    old_labels: list[row_format.Row] = []
    new_labels: list[row_format.Row] = []

    for run in runs:
        is_new = run.stored_status is None
        if is_new or (run.status is run.stored_status and run.ended_at is None):
            same_status.append(row_format.run_row(run, is_new))
        else:
            other_status.append(row_format.run_row(run, is_new))

        labels = run.current_labels
        if run.stored_labels is not None or (labels and run.status is not run.stored_status):
            old = _label_rows(
                run, run.stored_status, labels if run.stored_labels is None else run.stored_labels
            )
            new = _label_rows(run, run.status, labels)
            old_labels += [row for row in old if row not in new]
            new_labels += [row for row in new if row not in old]
        run.stored_status, run.stored_labels = run.status, None

    # SQLite rewrites the indexes of every column that is set, even to its old value. So the status columns are left
    # out for runs whose status has not changed.
    writes = [
        bulk.upsert(tables.runs, same_status, unchanged=_SET_WITH_STATUS),
        bulk.upsert(tables.runs, other_status),
    ]
    if old_labels or new_labels:
        writes += [bulk.delete(tables.labels, old_labels), bulk.insert(tables.labels, new_labels)]
    return writes


def _label_rows(run: Run, status: RunStatus | None, labels: Mapping[str, str]) -> dict[row_format.Row, None]:
    """Return the rows, as an ordered set, by which a run with this status and these labels is found."""
    return dict.fromkeys(
        [(run.app, status.value, *label, run.id) for label in labels.items()] if status else []
    )


def _logs(changes: Changes) -> list[bulk.Write]:
    labels = [(line.app, "log", *label, line.id) for line in changes.logs for label in line.labels.items()]
    return [
        bulk.insert(tables.logs, list(map(row_format.log_row, changes.logs))),
        bulk.insert(tables.labels, labels),
    ]


def _context(changes: Changes) -> list[bulk.Write]:
    kept: list[row_format.Row] = []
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


def _payload_deletions(sizes: Mapping[tuple[str, int], int], kinds: list[int]) -> Iterator[bulk.Write]:
    """Yield the deletions of payloads, grouped by their size to the nearest power of two.

    Each group is weighted by that size, so that a large operation can tell how many deletions fit in one piece.
    """
    by_order: dict[int, list[row_format.Row]] = defaultdict(list)
    for key, size in sizes.items():
        by_order[size.bit_length()] += [(*key, kind) for kind in kinds]
    for order, keys in by_order.items():
        yield bulk.delete(tables.payloads, keys, weight=2**order // len(kinds) // 4)

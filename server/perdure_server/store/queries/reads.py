"""The commit loop's queries. They see what their own transaction has written."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection

from perdure_server.core import hints
from perdure_server.core.changes import AttemptKey, Copy, EndedAttempt
from perdure_server.core.model.run import Context, Run
from perdure_server.core.model.stage import STAGE_BYTES, Stage
from perdure_server.core.model.unread_signals import Signal
from perdure_server.core.payloads import PayloadKey
from perdure_server.core.policies.limiter import HAS_CAPACITY
from perdure_server.store import bulk, row_format, tables


class Receipt(NamedTuple):
    app: str
    request_id: str
    digest: str
    answer: bytes
    created_at: float


class Queued(NamedTuple):
    """A stage that waits for a worker. These sort in the order in which they are to be leased."""

    negated_priority: int
    queued_at: float
    run_id: str
    position: int
    limiter: str


_stage, _signal = tables.stages.c, tables.signals.c
_NOT_EXCLUDED = _stage.run_id.not_in(sa.bindparam("excluded", expanding=True))

_QUEUED = (
    sa.select(_stage.priority, _stage.queued_at, _stage.run_id, _stage.position)
    .where(_stage.app == sa.bindparam("app"), _stage.handler == sa.bindparam("handler"))
    .where(_stage.limiter == sa.bindparam("limiter"), _stage.queued_at.is_not(None))
    .order_by(_stage.priority.desc(), _stage.queued_at, _stage.run_id, _stage.position)
    .limit(sa.bindparam("limit"))
)
_TIMERS = (
    sa.select(_stage.due_at, _stage.run_id, _stage.position)
    .where(_stage.due_at.is_not(None))
    .order_by(_stage.due_at)
    .limit(sa.bindparam("limit"))
)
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
_SIGNAL_WITH_ID = sa.select(_signal.number).where(
    _signal.run_id == sa.bindparam("run_id"),
    _signal.name == sa.bindparam("name"),
    _signal.id == sa.bindparam("id"),
)
_HAS_WORK = sa.select(
    sa.exists().where(
        _stage.due_at.is_not(None),
        _stage.status.in_(["RUNNING", "CANCELLED"]),
    )
    | sa.exists().where(
        _stage.queued_at.is_not(None),
        _stage.handler.in_(sa.bindparam("handlers", expanding=True)),
        (_stage.limiter == "")
        | _stage.limiter.in_(
            sa.select(tables.limiters.c.name).where(tables.limiters.c.due_at == HAS_CAPACITY)
        ),
    )
)


def runs(connection: Connection, run_ids: Iterable[str], lock: str = "") -> list[Run]:
    """Runs without their stages or context. Locks are taken in order of id, so servers can't deadlock.

    Text that can't be an id is not sent, because a database may refuse it.
    """
    keys = [(run_id,) for run_id in sorted(run_ids) if run_id.isalnum()]
    return [row_format.to_run(row) for row in bulk.select(connection, tables.runs, keys, lock)]


def runs_with_keys(connection: Connection, keys: Collection[tuple[str, str]]) -> dict[tuple[str, str], Run]:
    """By application and idempotency key."""
    found = bulk.select(connection, tables.runs, list(keys), by=("app", "idempotency_key"))
    return {(run.app, run.idempotency_key or ""): run for run in map(row_format.to_run, found)}


def fill(connection: Connection, bare: Collection[Run]) -> None:
    """Give runs their stages, unread signals and context."""
    found: dict[str, list[Stage]] = defaultdict(list)
    small = [(run.id,) for run in bare if run.stage_count <= _STAGES_PER_PAGE]
    large = (_stage_rows(connection, run.id) for run in bare if run.stage_count > _STAGES_PER_PAGE)
    for row in chain(bulk.select(connection, tables.stages, small), *large):
        found[row[0]].append(row_format.to_stage(row))

    for run in bare:
        run.index(sorted(found[run.id], key=attrgetter("position")))
        run.stage_bytes = sum([STAGE_BYTES + stage.size for stage in found[run.id]])
    _fill_unread(connection, bare)
    fill_context(connection, bare)


def _stage_rows(connection: Connection, run_id: str) -> Iterator[row_format.Row]:
    """A page at a time, since the rows take as much memory as the stages that are made of them."""
    after = -1
    while page := connection.execute(_STAGES_AFTER, {"run_id": run_id, "after": after}).all():
        yield from page
        after = page[-1].position


def catch_up(connection: Connection, run: Run, fresh: Run, most_rows: int) -> int | None:
    """Bring a cached run up to what another server made of it, and return the count of the rows that differed.

    If those are too many, change nothing and return None.
    """
    since = {"run_id": run.id, "version": run.version, "limit": most_rows + 1}
    stage_rows = connection.execute(_CHANGED_STAGES, since).all()
    signal_rows = connection.execute(_CHANGED_SIGNALS, since).all() if fresh.signal_count else []
    if len(stage_rows) + len(signal_rows) > most_rows:
        return None

    added = []
    for stage in sorted(map(row_format.to_stage, stage_rows), key=attrgetter("position")):
        if stage.position in run.stages:
            row_format.refresh_stage(run.stages[stage.position], stage)
            run.note_wait(stage)
        else:
            added.append(stage)
    run.index(added)

    for signal in (Signal(*row[1:]) for row in signal_rows):
        run.unread.take(signal.number)
        if signal.unread and signal.refusal is None:
            run.unread.add(signal)

    has_new_context = fresh.context_changed_in > run.version
    row_format.refresh_run(run, fresh)
    if has_new_context:
        fill_context(connection, [run])
    return len(stage_rows) + len(signal_rows)


def unread_signals(connection: Connection, run: Run, limit: int) -> list[Signal]:
    """Oldest first."""
    if not run.unread_count:
        return []
    query = sa.select(tables.signals).where(_signal.run_id == run.id, sa.text("unread"))
    return [Signal(*row[1:]) for row in connection.execute(query.order_by(_signal.number).limit(limit))]


def has_signal(connection: Connection, run_id: str, name: str, signal_id: str) -> bool:
    return (
        connection.execute(_SIGNAL_WITH_ID, {"run_id": run_id, "name": name, "id": signal_id}).first()
        is not None
    )


def _fill_unread(connection: Connection, runs: Collection[Run]) -> None:
    by_id = {run.id: run for run in runs if run.unread_count}
    found = bulk.select(connection, tables.signals, [(run_id,) for run_id in by_id], only="unread")
    for run_id, *columns in found:
        if (signal := Signal(*columns)).refusal is None:
            by_id[run_id].unread.add(signal)


def fill_context(connection: Connection, runs: Collection[Run]) -> None:
    by_id = {run.id: run for run in runs if run.context_size}
    for run in runs:
        run.context = Context()

    found = bulk.select(connection, tables.context, [(run_id,) for run_id in by_id])
    for run_id, key, secret, text, hinted in found:
        context = by_id[run_id].context
        (context.secrets if secret else context.values)[key] = hints.attach(text, hinted)


def queued(
    connection: Connection, app: str, handler: str, limiter: str, limit: int, excluded: list[str]
) -> list[Queued]:
    query = _QUEUED.where(_NOT_EXCLUDED) if excluded else _QUEUED
    found = connection.execute(
        query, {"app": app, "handler": handler, "limiter": limiter, "limit": limit, "excluded": excluded}
    )
    return [
        Queued(-priority, at, run_id, position, limiter) for priority, at, run_id, position in found.all()
    ]


def queue_heads(
    connection: Connection, queues: Sequence[tuple[str, str]]
) -> dict[tuple[str, str], tuple[int, float]]:
    """For each application and handler that has queued stages, the start of its first stage's `Queued`."""
    rest = "AND limiter = '' AND queued_at IS NOT NULL ORDER BY priority DESC, queued_at"
    found = bulk.firsts(
        connection, tables.stages, ("app", "handler"), queues, ("priority", "queued_at"), rest
    )
    return {(app, handler): (-priority, queued_at) for app, handler, priority, queued_at in found}


def timers(connection: Connection, limit: int, excluded: list[str]) -> list[tuple[float, str, int]]:
    """The earliest timers, each as its time, run id and stage position."""
    query = _TIMERS.where(_NOT_EXCLUDED) if excluded else _TIMERS
    found = connection.execute(query, {"limit": limit, "excluded": excluded})
    return [(due_at, run_id, position) for due_at, run_id, position in found.all()]


def has_work_for(connection: Connection, handlers: list[str]) -> bool:
    """Whether any attempt is running, or any stage could be leased by one of these handlers."""
    return bool(connection.scalar(_HAS_WORK, {"handlers": handlers}))


SMALL_PAYLOAD_BYTES = 4096


def small_payloads(connection: Connection, keys: Collection[PayloadKey]) -> dict[PayloadKey, str]:
    """Those of at most `SMALL_PAYLOAD_BYTES`, with their hints."""
    both = " + ".join(bulk.size_sql(connection, column) for column in ("found.json", "found.hints"))
    return payloads(connection, keys, f"{both} <= {SMALL_PAYLOAD_BYTES}")


def payloads(connection: Connection, keys: Collection[PayloadKey], only: str = "") -> dict[PayloadKey, str]:
    found = bulk.select(connection, tables.payloads, list(keys), only=only)
    return {
        (run_id, position, kind): hints.attach(text, hinted) for run_id, position, kind, text, hinted in found
    }


def copies(connection: Connection, wanted: Mapping[PayloadKey, Copy]) -> dict[PayloadKey, str]:
    originals = payloads(connection, {copy.original for copy in wanted.values()})
    return {key: originals[copy.original] for key, copy in wanted.items()}


def attempts(connection: Connection, keys: Collection[AttemptKey]) -> dict[AttemptKey, EndedAttempt]:
    found = map(row_format.to_attempt, bulk.select(connection, tables.attempts, list(keys)))
    return {(attempt.run_id, attempt.position, attempt.number): attempt for attempt in found}


def receipts(connection: Connection, keys: Collection[tuple[str, str]]) -> dict[tuple[str, str], Receipt]:
    return {(row[0], row[1]): Receipt(*row) for row in bulk.select(connection, tables.receipts, list(keys))}

"""The commit loop's queries. They see what their own transaction has written."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from operator import attrgetter
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection

from perdure_server.core import hints
from perdure_server.core.gates import AJAR
from perdure_server.core.model import Context, Run, Signal, Stage
from perdure_server.core.moment import AttemptKey, EndedAttempt, PayloadKey
from perdure_server.store import bulk, rows, tables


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
    gate: str


_stage, _signal = tables.stages.c, tables.signals.c
_NOT_EXCLUDED = _stage.run_id.not_in(sa.bindparam("excluded", expanding=True))

_QUEUED = (
    sa.select(_stage.priority, _stage.queued_at, _stage.run_id, _stage.position)
    .where(_stage.app == sa.bindparam("app"), _stage.handler == sa.bindparam("handler"))
    .where(_stage.gate == sa.bindparam("gate"), _stage.queued_at.is_not(None))
    .order_by(_stage.priority.desc(), _stage.queued_at, _stage.run_id, _stage.position)
    .limit(sa.bindparam("limit"))
)
_TIMERS = (
    sa.select(_stage.due_at, _stage.run_id, _stage.position)
    .where(_stage.due_at.is_not(None))
    .order_by(_stage.due_at)
    .limit(sa.bindparam("limit"))
)
_CHANGED_STAGES = (
    sa.select(tables.stages)
    .where(_stage.run_id == sa.bindparam("run_id"), _stage.version > sa.bindparam("version"))
    .order_by(_stage.position)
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
        (_stage.gate == "")
        | _stage.gate.in_(sa.select(tables.gates.c.name).where(tables.gates.c.due_at == AJAR)),
    )
)


def runs(connection: Connection, run_ids: Iterable[str], lock: str = "") -> list[Run]:
    """Runs without their stages or context. Locks are taken in order of id, so servers can't deadlock.

    Text that can't be an id is not sent, because a database may refuse it.
    """
    keys = [(run_id,) for run_id in sorted(run_ids) if run_id.isalnum()]
    return [rows.to_run(row) for row in bulk.select(connection, tables.runs, keys, lock)]


def runs_with_keys(connection: Connection, keys: Collection[tuple[str, str]]) -> dict[tuple[str, str], Run]:
    """By application and idempotency key."""
    found = bulk.select(connection, tables.runs, list(keys), by=("app", "idempotency_key"))
    return {(run.app, run.idempotency_key or ""): run for run in map(rows.to_run, found)}


def fill(connection: Connection, bare: Collection[Run]) -> None:
    """Give runs their stages, unread signals and context."""
    found: dict[str, list[Stage]] = defaultdict(list)
    for row in bulk.select(connection, tables.stages, [(run.id,) for run in bare]):
        found[row[0]].append(rows.to_stage(row))

    for run in bare:
        run.index(sorted(found[run.id], key=attrgetter("position")))
    _fill_unread(connection, bare)
    fill_context(connection, bare)


def catch_up(connection: Connection, run: Run, fresh: Run) -> None:
    """Bring a cached run up to what another server made of it."""
    added = []
    for row in connection.execute(_CHANGED_STAGES, {"run_id": run.id, "version": run.version}):
        stage = rows.to_stage(row)
        if stage.position in run.stages:
            rows.refresh_stage(run.stages[stage.position], stage)
            run.note_wait(stage)
        else:
            added.append(stage)

    run.index(added)
    rows.refresh_run(run, fresh)
    _fill_unread(connection, [run])
    fill_context(connection, [run])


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
    for run in runs:
        run.unread = {}

    if by_id:
        query = sa.select(tables.signals).where(_signal.run_id.in_(by_id), sa.text("unread"))
        for run_id, *columns in connection.execute(query.order_by(_signal.run_id, _signal.number)):
            signal = Signal(*columns)
            if signal.refusal is None:
                by_id[run_id].unread.setdefault(signal.name, []).append(signal)


def fill_context(connection: Connection, runs: Collection[Run]) -> None:
    by_id = {run.id: run for run in runs if run.context_size}
    for run in runs:
        run.context = Context()

    found = bulk.select(connection, tables.context, [(run_id,) for run_id in by_id])
    for run_id, key, secret, text, hinted in found:
        context = by_id[run_id].context
        (context.secrets if secret else context.values)[key] = hints.attach(text, hinted)


def queued(
    connection: Connection, app: str, handler: str, gate: str, limit: int, excluded: list[str]
) -> list[Queued]:
    query = _QUEUED.where(_NOT_EXCLUDED) if excluded else _QUEUED
    found = connection.execute(
        query, {"app": app, "handler": handler, "gate": gate, "limit": limit, "excluded": excluded}
    )
    return [Queued(-priority, at, run_id, position, gate) for priority, at, run_id, position in found.all()]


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
    size = "length(CAST({} AS BLOB))" if connection.dialect.name == "sqlite" else "octet_length({})"
    both = f"{size.format('found.json')} + coalesce({size.format('found.hints')}, 0)"
    return payloads(connection, keys, f"{both} <= {SMALL_PAYLOAD_BYTES}")


def payloads(connection: Connection, keys: Collection[PayloadKey], only: str = "") -> dict[PayloadKey, str]:
    found = bulk.select(connection, tables.payloads, list(keys), only=only)
    return {
        (run_id, position, kind): hints.attach(text, hinted) for run_id, position, kind, text, hinted in found
    }


def attempts(connection: Connection, keys: Collection[AttemptKey]) -> dict[AttemptKey, EndedAttempt]:
    found = map(rows.to_attempt, bulk.select(connection, tables.attempts, list(keys)))
    return {(attempt.run_id, attempt.position, attempt.number): attempt for attempt in found}


def receipts(connection: Connection, keys: Collection[tuple[str, str]]) -> dict[tuple[str, str], Receipt]:
    return {(row[0], row[1]): Receipt(*row) for row in bulk.select(connection, tables.receipts, list(keys))}

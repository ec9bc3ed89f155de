"""Reads and writes policies and their limiters."""

from collections.abc import Collection

import sqlalchemy as sa
from sqlalchemy import Connection

from perdure._shared.enums import RunStatus
from perdure_server.core.model.admission import queue_of_limiter
from perdure_server.core.policies.limiter import HAS_CAPACITY, Limiter
from perdure_server.core.policies.rules import Policies, limiters_of
from perdure_server.store import bulk, row_format, tables
from perdure_server.store.queries import coordination, run_reads

LimiterKey = tuple[str, str]

_policy, _limiter, _stage = tables.policies.c, tables.limiters.c, tables.stages.c
_change = tables.policy_changes.c
_ALL = sa.select(tables.policies).order_by(_policy.app, _policy.name)
_HAS_CAPACITY = (
    sa.select(tables.limiters)
    .where(
        _limiter.due_at == HAS_CAPACITY,
        sa.tuple_(_limiter.app, _limiter.name) > sa.tuple_(sa.bindparam("app"), sa.bindparam("name")),
    )
    .order_by(_limiter.app, _limiter.name)
    .limit(sa.bindparam("limit"))
)
_EARLIEST = (
    sa.select(_limiter.due_at, _limiter.app, _limiter.name)
    .where(_limiter.due_at > HAS_CAPACITY)
    .order_by(_limiter.due_at)
    .limit(sa.bindparam("limit"))
)


def load(connection: Connection, app: str | None = None) -> list[tuple[str, str, bytes]]:
    found = connection.execute(_ALL if app is None else _ALL.where(_policy.app == app))
    return [(app, name, definition) for app, name, definition in found]


def put(connection: Connection, app: str, name: str, definition: bytes) -> None:
    bulk.write(connection, bulk.upsert(tables.policies, [(app, name, definition)]))


def delete(connection: Connection, app: str, name: str) -> bool:
    return bool(connection.execute(sa.delete(tables.policies).filter_by(app=app, name=name)).rowcount)


def record_change(connection: Connection, app: str, name: str, now: float) -> None:
    bulk.write(connection, bulk.upsert(tables.policy_changes, [(app, name, now)]))


def unfinished_changes(connection: Connection, until: float) -> list[tuple[str, str, float]]:
    """Return the application, the policy's name and the time of each change that was recorded by the time `until`."""
    query = (
        sa.select(tables.policy_changes)
        .where(_change.changed_at <= until)
        .order_by(_change.app, _change.name)
    )
    return [(app, name, changed_at) for app, name, changed_at in connection.execute(query)]


def finish_change(connection: Connection, app: str, name: str, changed_at: float) -> None:
    """Delete the record of a change, unless the policy has changed again since."""
    connection.execute(
        sa.delete(tables.policy_changes).filter_by(app=app, name=name).where(_change.changed_at <= changed_at)
    )


def limiters(connection: Connection, keys: Collection[LimiterKey], lock: str = "") -> list[Limiter]:
    return list(map(row_format.to_limiter, bulk.select(connection, tables.limiters, sorted(keys), lock)))


def limiters_with_capacity(connection: Connection, after: LimiterKey, limit: int) -> list[Limiter]:
    """Return a page of the limiters that have both capacity and held stages, in order of key."""
    return list(
        map(
            row_format.to_limiter,
            connection.execute(_HAS_CAPACITY, {"app": after[0], "name": after[1], "limit": limit}),
        )
    )


def earliest_limiters(connection: Connection, limit: int) -> list[tuple[float, str, str]]:
    return [(due_at, app, name) for due_at, app, name in connection.execute(_EARLIEST, {"limit": limit})]


def running_stages(connection: Connection, app: str) -> list[tuple[str, int]]:
    """Return the run id and the position of each of the application's running stages."""
    query = sa.select(_stage.run_id, _stage.position).where(
        _stage.due_at.is_not(None), _stage.status == "RUNNING", _stage.app == app
    )
    return [(run_id, position) for run_id, position in connection.execute(query)]


def limiter_names(connection: Connection, app: str, policy_name: str, after: str, limit: int) -> list[str]:
    """Return the names of up to `limit` of the policy's limiters, in order, beginning after the name `after`."""
    first, end = limiters_of(policy_name)
    query = sa.select(_limiter.name).where(
        _limiter.app == app, _limiter.name >= first, _limiter.name < end, _limiter.name > after
    )
    return list(connection.scalars(query.order_by(_limiter.name).limit(limit)))


def held_runs(connection: Connection, app: str, policy_name: str) -> list[str]:
    """Return the ids of the runs that have stages held at the policy's limiters."""
    first, end = limiters_of(policy_name)
    held = sa.select(_stage.run_id).where(
        _stage.app == app, _stage.limiter >= first, _stage.limiter < end, _stage.ready_at.is_not(None)
    )
    return sorted(set(connection.scalars(held)))


def runs_under_limit(connection: Connection, app: str, policy_name: str) -> list[str]:
    """Return the ids of the open runs that the policy's `open_runs` applies to, or did before it was changed.

    The runs that are under way come first, so that they are counted before any other is admitted.
    """
    own = Policies(each for each in load(connection, app) if each[1] == policy_name)
    policy = own.of_limiter(app, policy_name)
    has_queues = connection.scalar(
        sa.select(sa.exists().where(coordination.is_queue_of_policy(app, policy_name)))
    )
    if not (has_queues or (policy and policy.open_runs)):
        return []

    prefix, found = queue_of_limiter(limiters_of(policy_name)[0]), []
    statuses = [status.value for status in RunStatus if not status.is_terminal]
    query = sa.select(tables.runs).where(tables.runs.c.app == app, tables.runs.c.status.in_(statuses))
    for row in connection.execute(query.execution_options(yield_per=500)):
        run = run_reads.to_run(connection, row)
        queues = [run.queue or "", *run.admission.slots] if run.admission else []
        if own.run_queues(run) or any(name.startswith(prefix) for name in queues):
            found.append((run.is_waiting, run.id))
    return [run_id for _, run_id in sorted(found)]

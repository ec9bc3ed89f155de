"""Reads and writes schedules and their ticks."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from perdure._shared.enums import RunStatus, TickOutcome
from perdure_server.core.schedules.ticking import Schedule, Tick
from perdure_server.store import bulk, tables

ScheduleKey = tuple[str, str]

_schedule, _tick, _run = tables.schedules.c, tables.ticks.c, tables.runs.c
_EARLIEST = (
    sa.select(_schedule.next_at, _schedule.app, _schedule.name)
    .where(_schedule.next_at.is_not(None))
    .order_by(_schedule.next_at)
    .limit(sa.bindparam("limit"))
)


def load(connection: Connection, keys: Sequence[ScheduleKey], lock: str = "") -> list[Schedule]:
    return [Schedule(*row) for row in bulk.select(connection, tables.schedules, sorted(keys), lock)]


def pipeline(connection: Connection, app: str, name: str) -> bytes:
    ((*_, data),) = bulk.select(connection, tables.schedule_pipelines, [(app, name)])
    return bytes(data)


def write_of(schedule: Schedule) -> bulk.Write:
    return bulk.upsert(tables.schedules, [astuple(schedule)])


def write_of_pipeline(app: str, name: str, data: bytes) -> bulk.Write:
    return bulk.upsert(tables.schedule_pipelines, [(app, name, data)])


def delete(connection: Connection, app: str, name: str) -> None:
    of_it = (tables.schedules, tables.schedule_pipelines, tables.ticks)
    bulk.write(connection, *(bulk.delete(table, [(app, name)]) for table in of_it))


def earliest(connection: Connection, limit: int) -> list[tuple[float, str, str]]:
    return [(at, app, name) for at, app, name in connection.execute(_EARLIEST, {"limit": limit})]


def with_queued_ticks(connection: Connection) -> list[ScheduleKey]:
    query = sa.select(_schedule.app, _schedule.name).where(sa.text("queued_count > 0"))
    return [(app, name) for app, name in connection.execute(query)]


def run_ids(connection: Connection, app: str, name: str, statuses: Iterable[RunStatus]) -> list[str]:
    wanted = _run.status.in_([status.value for status in statuses])
    query = sa.select(_run.id).where(_run.app == app, _run.schedule == name, wanted)
    return list(connection.scalars(query))


def of_schedule(app: str, name: str) -> sa.ColumnElement[bool]:
    return sa.and_(_tick.app == app, _tick.schedule == name)


def read_ticks(connection: Connection, query: sa.Select[*tuple[Any, ...]]) -> list[Tick]:
    return [
        Tick(scheduled_for, trigger_id, TickOutcome(outcome), bool(backfilled), run_id, reason)
        for _, _, scheduled_for, trigger_id, outcome, backfilled, run_id, reason, _ in bulk.read(
            connection, tables.ticks, query
        )
    ]


def queued(connection: Connection, app: str, name: str, limit: int, only_backfilled: bool) -> list[Tick]:
    query = sa.select(tables.ticks).where(of_schedule(app, name), sa.text("outcome = 'QUEUED'"))
    if only_backfilled:
        query = query.where(_tick.backfilled)
    return read_ticks(connection, query.order_by(_tick.scheduled_for).limit(limit))


def recorded_times(connection: Connection, app: str, name: str, start: float, end: float) -> set[float]:
    """Return the schedule's own times in this range whose ticks have started or are queued.

    Manual triggers don't count.
    """
    taken = _tick.outcome.in_([TickOutcome.STARTED.value, TickOutcome.QUEUED.value])
    query = sa.select(_tick.scheduled_for).where(of_schedule(app, name), _tick.trigger_id == "", taken)
    return set(connection.scalars(query.where(_tick.scheduled_for.between(start, end))))


def write_of_ticks(app: str, name: str, ticks: Iterable[Tick], now: float) -> bulk.Write:
    rows = [
        (
            app,
            name,
            tick.scheduled_for,
            tick.trigger_id,
            tick.outcome.value,
            tick.backfilled,
            tick.run_id,
            tick.reason,
            now,
        )
        for tick in ticks
    ]
    return bulk.upsert(tables.ticks, rows)

"""Views of schedules and their ticks."""

from itertools import islice
from typing import NamedTuple

import sqlalchemy as sa

from perdure._shared import validation
from perdure._shared.errors import InvalidRequest, NotFound
from perdure.v1 import schedule_service_pb2 as wire
from perdure_server.core.schedules import ticking, timing
from perdure_server.core.schedules.ticking import Schedule, Tick
from perdure_server.store import tables
from perdure_server.store.queries import schedules as stored
from perdure_server.views.reader import ViewReader
from perdure_server.views.replies import page_size, timestamp

_LARGEST_PAGE = 1_000
_SCHEDULES_PER_PAGE = 500

_column = tables.schedules.c


class PastTick(NamedTuple):
    tick: wire.Tick
    is_manual: bool
    is_backfilled: bool
    # None if the tick started no run, or if its run has been deleted.
    run_status: str | None


class PastTicks(NamedTuple):
    ticks: list[PastTick]
    next_page_token: str


def get_schedule(reader: ViewReader, request: wire.GetScheduleRequest) -> wire.GetScheduleResponse:
    validation.check_count(request.upcoming, _LARGEST_PAGE, "upcoming")
    schedule = _named(reader, request.name)
    times = islice(timing.times_after(schedule.timing, schedule.anchor, reader.now), max(request.upcoming, 0))
    return wire.GetScheduleResponse(
        schedule=ticking.view(schedule), upcoming=filter(None, map(timestamp, times))
    )


def list_schedules(reader: ViewReader, request: wire.ListSchedulesRequest) -> wire.ListSchedulesResponse:
    validation.check_text(request.page_token, "page_token")
    query = sa.select(tables.schedules).where(_column.app == reader.app, _column.name > request.page_token)
    found = reader.connection.execute(query.order_by(_column.name).limit(_SCHEDULES_PER_PAGE + 1)).all()
    page = found[:_SCHEDULES_PER_PAGE]

    return wire.ListSchedulesResponse(
        schedules=[ticking.view(Schedule(*row)) for row in page],
        next_page_token=page[-1].name if len(found) > len(page) else None,
    )


def first_names(reader: ViewReader, count: int) -> list[str]:
    """Return the names of the application's first `count` schedules, in alphabetical order."""
    query = sa.select(_column.name).where(_column.app == reader.app).order_by(_column.name)
    return list(reader.connection.scalars(query.limit(count)))


def list_ticks(reader: ViewReader, request: wire.ListTicksRequest) -> wire.ListTicksResponse:
    found, next_token = _page_of_ticks(reader, request)
    return wire.ListTicksResponse(ticks=map(_tick_view, found), next_page_token=next_token)


def past_ticks(reader: ViewReader, request: wire.ListTicksRequest) -> PastTicks:
    """Return what `list_ticks` does, and for the dashboard also where each tick came from and its run's status."""
    found, next_token = _page_of_ticks(reader, request)
    run = tables.runs.c
    started = [tick.run_id for tick in found if tick.run_id]
    statuses = dict(reader.connection.execute(sa.select(run.id, run.status).where(run.id.in_(started))).all())
    return PastTicks(
        [
            PastTick(_tick_view(tick), bool(tick.trigger_id), tick.backfilled, statuses.get(tick.run_id))
            for tick in found
        ],
        next_token,
    )


def _page_of_ticks(reader: ViewReader, request: wire.ListTicksRequest) -> tuple[list[Tick], str]:
    tick = tables.ticks.c
    query = sa.select(tables.ticks).where(stored.of_schedule(reader.app, _named(reader, request.name).name))
    if request.page_token:
        query = query.where(
            sa.tuple_(tick.scheduled_for, tick.trigger_id) < _parse_tick_token(request.page_token)
        )

    size = page_size(request.page_size, default=_LARGEST_PAGE, largest=_LARGEST_PAGE)
    found = stored.read_ticks(
        reader.connection, query.order_by(tick.scheduled_for.desc(), tick.trigger_id.desc()).limit(size + 1)
    )
    page = found[:size]
    return page, f"{page[-1].scheduled_for!r} {page[-1].trigger_id}" if len(found) > size else ""


def _tick_view(tick: Tick) -> wire.Tick:
    return wire.Tick(
        scheduled_for=timestamp(tick.scheduled_for),
        outcome=f"TICK_OUTCOME_{tick.outcome}",
        run_id=tick.run_id,
        reason=tick.reason,
    )


def _named(reader: ViewReader, name: str) -> Schedule:
    validation.check_name(name, "name")
    row = reader.connection.execute(
        sa.select(tables.schedules).where(_column.app == reader.app, _column.name == name)
    ).first()
    if row is None:
        raise NotFound(f"there is no schedule {name!r}")
    return Schedule(*row)


def _parse_tick_token(page_token: str) -> tuple[float, str]:
    validation.check_text(page_token, "page_token")
    time, _, trigger_id = page_token.partition(" ")
    try:
        return float(time), trigger_id
    except ValueError:
        raise InvalidRequest(validation.BAD_PAGE_TOKEN) from None

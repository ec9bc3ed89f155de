"""Views of schedules and their ticks."""

from itertools import islice

import sqlalchemy as sa

from perdure._shared import validation
from perdure._shared.errors import InvalidRequest, NotFound
from perdure.v1 import schedule_service_pb2 as wire
from perdure_server.core.schedules import ticking, timing
from perdure_server.core.schedules.ticking import Schedule
from perdure_server.store import tables
from perdure_server.store.queries import schedules as stored
from perdure_server.views.reader import ViewReader
from perdure_server.views.replies import page_size, timestamp

_LARGEST_PAGE = 1_000
_SCHEDULES_PER_PAGE = 500

_column = tables.schedules.c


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
    found = reader.connection.execute(query.order_by(_column.name).limit(_SCHEDULES_PER_PAGE)).all()

    return wire.ListSchedulesResponse(
        schedules=[ticking.view(Schedule(*row)) for row in found],
        next_page_token=found[-1].name if len(found) == _SCHEDULES_PER_PAGE else None,
    )


def first_names(reader: ViewReader, count: int) -> list[str]:
    """Return the names of the application's first `count` schedules, in alphabetical order."""
    query = sa.select(_column.name).where(_column.app == reader.app).order_by(_column.name)
    return list(reader.connection.scalars(query.limit(count)))


def list_ticks(reader: ViewReader, request: wire.ListTicksRequest) -> wire.ListTicksResponse:
    tick = tables.ticks.c
    query = sa.select(tables.ticks).where(stored.of_schedule(reader.app, _named(reader, request.name).name))
    if request.page_token:
        query = query.where(
            sa.tuple_(tick.scheduled_for, tick.trigger_id) < _parse_tick_token(request.page_token)
        )

    size = page_size(request.page_size, default=_LARGEST_PAGE, largest=_LARGEST_PAGE)
    found = stored.read_ticks(
        reader.connection, query.order_by(tick.scheduled_for.desc(), tick.trigger_id.desc()).limit(size)
    )

    response = wire.ListTicksResponse()
    for row in found:
        outcome = f"TICK_OUTCOME_{row.outcome}"
        response.ticks.add(
            scheduled_for=timestamp(row.scheduled_for), outcome=outcome, run_id=row.run_id, reason=row.reason
        )
    if len(found) == size:
        response.next_page_token = f"{found[-1].scheduled_for!r} {found[-1].trigger_id}"
    return response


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

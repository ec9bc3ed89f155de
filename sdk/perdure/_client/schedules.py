"""`client.schedules`: schedules, which start runs at set times. Each such time is a tick."""

import builtins
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

from perdure._client.drivers import (
    AsyncDriver,
    BlockingDriver,
    Call,
    CallSequence,
    SubClient,
    operation,
    pages,
)
from perdure._client.request_ids import request_id
from perdure._client.run import AsyncRun, Run
from perdure._client.wire_enums import member_of, name_of
from perdure._definitions.arguments import Duration, aware, optional_seconds, whole_number
from perdure._definitions.pipeline import Pipeline, as_pipeline, pipeline_message
from perdure._definitions.stage import HandlerOrName
from perdure._shared import validation
from perdure._shared.enums import TickOutcome
from perdure._shared.errors import InvalidRequest
from perdure.v1 import schedule_service_pb2 as wire


@dataclass(frozen=True)
class ScheduleView:
    """A schedule. One of `cron`, `every` and `at` is set. `next_at` is None if it is paused or has no ticks left."""

    name: str
    pipeline: str
    cron: str | None
    every: float | None
    at: datetime | None
    timezone: str
    overlap: str
    catch_up: str
    paused: bool
    next_at: datetime | None
    queued_ticks: int


@dataclass(frozen=True)
class TickView:
    """One tick, or scheduled time: the run that it started, or the reason why it started none."""

    scheduled_for: datetime
    outcome: TickOutcome
    run_id: str | None
    reason: str | None


class BaseSchedules(SubClient):
    """What `Schedules` and `AsyncSchedules` share."""

    @operation
    def put(
        self,
        name: str,
        work: Pipeline | HandlerOrName,
        input: Any = None,
        *,
        cron: str | None = None,
        every: Duration | None = None,
        at: datetime | None = None,
        timezone: str | None = None,
        overlap: Literal["skip", "queue", "replace", "allow"] = "skip",
        catch_up: Literal["latest", "none", "all"] = "latest",
        labels: Mapping[str, str] | None = None,
    ) -> CallSequence[ScheduleView]:
        """Create or replace a schedule that starts `work`. Putting the same schedule again changes nothing.

        Give exactly one of `cron`, `every` and `at`. `overlap` says what happens to a tick while an earlier run of
        the schedule is still open. `catch_up` says which of the ticks that were missed while the server was down
        still start a run.
        """
        if [cron, every, at].count(None) != 2:
            raise InvalidRequest("give one of cron, every and at")
        validation.check_text(cron or "", "cron")
        validation.check_text(timezone or "", "timezone")

        timing = wire.Timing(
            cron=cron,
            every_seconds=optional_seconds(every, "every"),
            at=None if at is None else aware(at, "at", timezone),
            timezone=timezone,
            overlap=_choice(overlap, "overlap", ["skip", "queue", "replace", "allow"]),
            catch_up=_choice(catch_up, "catch_up", ["latest", "none", "all"]),
        )
        pipeline = pipeline_message(as_pipeline(work, input), labels)
        return _view((yield from _change("PutSchedule", name, pipeline=pipeline, timing=timing)).schedule)

    @operation
    def get(self, name: str) -> CallSequence[ScheduleView]:
        """Return the schedule with this name. Raise `NotFound` if there is no such schedule."""
        return _view((yield Call("GetSchedule", wire.GetScheduleRequest(name=_named(name)))).schedule)

    @operation
    def list(self) -> CallSequence[builtins.list[ScheduleView]]:
        """Return every schedule, in order of name."""
        return [
            _view(each)
            for each in (yield from pages("ListSchedules", wire.ListSchedulesRequest(), "schedules"))
        ]

    @operation
    def upcoming(self, name: str, count: int = 10) -> CallSequence[builtins.list[datetime]]:
        """Return the schedule's next `count` times, in UTC."""
        request = wire.GetScheduleRequest(name=_named(name), upcoming=whole_number(count, "count"))
        return [time.ToDatetime(UTC) for time in (yield Call("GetSchedule", request)).upcoming]

    @operation
    def ticks(self, name: str, limit: int | None = None) -> CallSequence[builtins.list[TickView]]:
        """Return the schedule's past ticks and their outcomes, latest first."""
        ticks = yield from pages("ListTicks", wire.ListTicksRequest(name=_named(name)), "ticks", limit)
        return [_tick_view(tick) for tick in ticks]

    @operation
    def pause(self, name: str) -> CallSequence[None]:
        """Stop the schedule from starting runs. The runs that it has started go on."""
        yield from _change("PauseSchedule", name)

    @operation
    def resume(self, name: str) -> CallSequence[None]:
        """Resume a paused schedule from now. Ticks that were due during the pause start no runs."""
        yield from _change("ResumeSchedule", name)

    @operation
    def backfill(self, name: str, start: datetime, end: datetime) -> CallSequence[int]:
        """Queue the past ticks from `start` to `end`, both included, that have no run. Return how many."""
        reply = yield from _change(
            "BackfillSchedule", name, start=aware(start, "start"), end=aware(end, "end")
        )
        return int(reply.queued)

    @operation
    def delete(self, name: str) -> CallSequence[None]:
        """Remove the schedule and its ticks. The runs that it has started go on."""
        yield from _change("DeleteSchedule", name)


class Schedules(BaseSchedules, BlockingDriver):
    """A client's schedules."""

    def trigger(self, name: str) -> Run[Any]:
        """Start a run now, whatever `overlap` says, and even if the schedule is paused."""
        return Run(self, self._drive(_change("TriggerSchedule", name)).run_id, existed=False)


class AsyncSchedules(BaseSchedules, AsyncDriver):
    """`Schedules` whose methods are awaited."""

    async def trigger(self, name: str) -> AsyncRun[Any]:
        """See `Schedules.trigger`."""
        return AsyncRun(self, (await self._drive(_change("TriggerSchedule", name))).run_id, existed=False)


def _change(method: str, name: str, **fields: Any) -> CallSequence[Any]:
    request = getattr(wire, f"{method}Request")(name=_named(name), request_id=request_id(), **fields)
    return (yield Call(method, request))


def _named(name: str) -> str:
    validation.check_name(name, "name")
    return name


def _choice(given: str, field: str, choices: list[str]) -> str:
    if given not in choices:
        raise InvalidRequest(f"{field} must be {', '.join(choices[:-1])} or {choices[-1]}, not {given!r}")
    return f"{field}_{given}".upper()


def _view(schedule: wire.ScheduleView) -> ScheduleView:
    timing = schedule.timing
    return ScheduleView(
        name=schedule.name,
        pipeline=schedule.pipeline_name,
        cron=timing.cron or None,
        every=timing.every_seconds or None,
        at=timing.at.ToDatetime(UTC) if timing.HasField("at") else None,
        timezone=timing.timezone or "UTC",
        overlap=name_of(wire.Overlap, timing.overlap or wire.OVERLAP_SKIP).lower(),
        catch_up=name_of(wire.CatchUp, timing.catch_up or wire.CATCH_UP_LATEST).lower(),
        paused=schedule.paused,
        next_at=schedule.next_at.ToDatetime(UTC) if schedule.HasField("next_at") else None,
        queued_ticks=schedule.queued_ticks,
    )


def _tick_view(tick: wire.Tick) -> TickView:
    outcome = member_of(TickOutcome, wire.TickOutcome, tick.outcome)
    return TickView(tick.scheduled_for.ToDatetime(UTC), outcome, tick.run_id or None, tick.reason or None)

"""Decides what each tick of a schedule does: start a run, wait in the schedule's queue, or be skipped.

A tick is recorded in the same transaction that starts its run, and each scheduled time has at most one record. So
no time starts two runs, even after a crash or a change of the clock.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import islice, takewhile
from typing import Protocol

from google.protobuf.message import DecodeError

from perdure._shared import limits, truncation, validation
from perdure._shared.enums import TickOutcome
from perdure._shared.errors import Conflict, InvalidRequest
from perdure.v1 import pipeline_pb2
from perdure.v1 import schedule_service_pb2 as wire
from perdure_server.core.changes import Changes
from perdure_server.core.decision import DecisionContext
from perdure_server.core.model.run import Run
from perdure_server.core.runs import control, starting
from perdure_server.core.schedules import timing

_TICKS_PER_TRANSACTION = 100
MAX_BACKFILLED_TICKS = 10_000
# A backfill is refused if it would queue more ticks than this. The schedule's regular ticks are never refused.
_MAX_QUEUED_TICKS = 100_000
# A tick that is late by less than this does not count as missed, even if the server has only just started.
_LATE_SECONDS = 1
# The slack, in seconds, for comparing times that were rounded on their way to a caller and back.
_TOLERANCE = 1e-5
_BROKEN_RETRY_SECONDS = 3600


@dataclass(slots=True)
class Schedule:
    app: str
    name: str
    pipeline_name: str
    timing_bytes: bytes
    # When the schedule got its current times. An `every` interval counts from here.
    anchor: float
    paused: bool
    # The time of the next tick, or None if the schedule is paused or has no more times.
    next_at: float | None
    queued_count: int
    # The cost of starting the schedule's pipeline once. See `costs.py`.
    pipeline_cost: int
    # This goes up with every transaction that changes the schedule.
    version: int

    @property
    def timing(self) -> wire.Timing:
        return wire.Timing.FromString(self.timing_bytes)

    def time_after(self, time: float) -> float | None:
        return next(timing.times_after(self.timing, self.anchor, time), None)


@dataclass(slots=True)
class Tick:
    scheduled_for: float
    # A unique id if the tick was triggered by hand. Otherwise the id is empty, so that the table's key allows only one
    # record for each scheduled time.
    trigger_id: str = ""
    outcome: TickOutcome = TickOutcome.QUEUED
    backfilled: bool = False
    run_id: str | None = None
    reason: str | None = None


class TickStore(Protocol):
    """One schedule's stored pipeline, ticks and runs, including this transaction's changes. The engine supplies it."""

    def pipeline(self) -> bytes: ...
    def open_run_ids(self) -> Sequence[str]: ...
    def uncancelled_runs(self) -> Sequence[Run | None]: ...
    def queued(self, limit: int, *, only_backfilled: bool) -> Sequence[Tick]: ...
    def recorded_times(self, start: float, end: float) -> set[float]: ...
    def record(self, tick: Tick) -> None: ...


def put(
    app: str, request: wire.PutScheduleRequest, existing: Schedule | None, ctx: DecisionContext
) -> Schedule:
    """Validate a request to create or replace a schedule, and return the new schedule."""
    timing.check(request.timing, ctx.now)
    validation.check_size(
        request.pipeline.ByteSize(), limits.SCHEDULED_PIPELINE_BYTES, "a schedule's pipeline"
    )
    # Start the pipeline and throw the changes away, to validate the pipeline and measure its cost.
    dry_run = replace(ctx, changes=Changes(), max_cost=ctx.max_cost - ctx.changes.cost)
    starting.start(app, request.pipeline, dry_run)

    schedule = Schedule(
        app=app,
        name=request.name,
        pipeline_name=request.pipeline.name,
        timing_bytes=request.timing.SerializeToString(),
        anchor=math.floor(ctx.now * 1000) / 1000,
        paused=existing is not None and existing.paused,
        next_at=None,
        queued_count=existing.queued_count if existing else 0,
        pipeline_cost=dry_run.changes.cost,
        # Versions start from the clock, so that a schedule that is deleted and created again never repeats a
        # version.
        version=existing.version if existing else round(ctx.now * 1e6),
    )
    if existing is not None and timing.same_times(existing.timing, request.timing):
        schedule.anchor, schedule.next_at = existing.anchor, existing.next_at
    elif not schedule.paused:
        schedule.next_at = schedule.time_after(0 if request.timing.HasField("at") else ctx.now)
    return schedule


def set_paused(schedule: Schedule, paused: bool, ctx: DecisionContext) -> None:
    if schedule.paused != paused:
        schedule.paused = paused
        schedule.next_at = None if paused else schedule.time_after(ctx.now)


def trigger(schedule: Schedule, store: TickStore, ctx: DecisionContext) -> str:
    """Start a run now, whatever the schedule's times and overlap rule, and return the run's id."""
    tick = Tick(ctx.now, trigger_id=ctx.ids.make(ctx.now))
    _start(schedule, tick, store, ctx)
    if tick.run_id is None:
        raise Conflict(f"schedule {schedule.name!r} cannot start its run: {tick.reason}")
    return tick.run_id


def backfill(schedule: Schedule, start: float, end: float, store: TickStore, ctx: DecisionContext) -> int:
    """Queue a tick for each past time in the range that has no record yet, and return how many were queued."""
    if end < start:
        raise InvalidRequest("end must not be before start")

    def is_in_range(time: float) -> bool:
        return time <= min(end + _TOLERANCE, ctx.now) and (
            schedule.next_at is None or time < schedule.next_at
        )

    times = timing.times_after(schedule.timing, schedule.anchor, start - _TOLERANCE)
    in_range = list(islice(takewhile(is_in_range, times), MAX_BACKFILLED_TICKS + 1))
    if len(in_range) > MAX_BACKFILLED_TICKS:
        raise InvalidRequest(f"the range holds more ticks than the limit of {MAX_BACKFILLED_TICKS}")

    taken = store.recorded_times(start - _TOLERANCE, end + _TOLERANCE)
    fresh = [time for time in in_range if time not in taken]
    validation.check_count(
        schedule.queued_count + len(fresh), _MAX_QUEUED_TICKS, "the schedule's queued ticks"
    )
    for time in fresh:
        _queue(schedule, Tick(time, backfilled=True), store)
    return len(fresh)


def is_due(schedule: Schedule, ctx: DecisionContext) -> bool:
    return schedule.next_at is not None and schedule.next_at <= ctx.now


def replaces(schedule: Schedule, ctx: DecisionContext) -> bool:
    """Return whether `advance` may cancel the schedule's open runs, so that the caller must load them first."""
    return is_due(schedule, ctx) and schedule.timing.overlap == wire.OVERLAP_REPLACE


def startable(schedule: Schedule, store: TickStore, limit: int) -> Sequence[Tick]:
    """Return the oldest queued ticks that can start now, at most `limit` of them."""
    together = schedule.timing.overlap == wire.OVERLAP_ALLOW
    if not schedule.queued_count or (not together and store.open_run_ids()):
        return ()
    return store.queued(
        min(limit, _TICKS_PER_TRANSACTION) if together else 1, only_backfilled=schedule.paused
    )


def advance(schedule: Schedule, store: TickStore, max_starts: int, ctx: DecisionContext) -> bool:
    """Act on the ticks that are due, and start queued ticks. Return whether the caller should call again at once."""
    if schedule.next_at is not None and schedule.next_at <= ctx.now:
        try:
            _tick(schedule, schedule.next_at, store, ctx)
        except InvalidRequest as error:
            # The schedule's times can no longer be computed, as when this machine lacks its time zone.
            store.record(Tick(schedule.next_at, outcome=TickOutcome.FAILED, reason=str(error)))
            schedule.next_at = ctx.now + _BROKEN_RETRY_SECONDS

    ticks = startable(schedule, store, max_starts)
    for tick in ticks:
        schedule.queued_count -= 1
        _start(schedule, tick, store, ctx)
    return bool(ticks) and schedule.queued_count > 0


def _tick(schedule: Schedule, first: float, store: TickStore, ctx: DecisionContext) -> None:
    """Handle the scheduled times from `first` until now, following the schedule's `catch_up` rule."""
    rules = schedule.timing
    last = timing.latest(rules, schedule.anchor, first, ctx.now)
    later = takewhile(lambda time: time <= last, timing.times_after(rules, schedule.anchor, first))
    due = [first, *islice(later, _TICKS_PER_TRANSACTION - 1)]
    # A time can have a record already, if an `at` schedule was put again, or a schedule was resumed after the clock
    # went back.
    taken = store.recorded_times(first, last)
    fresh = [time for time in due if time not in taken]

    def was_missed(time: float) -> bool:
        return time < last or (
            time < max(ctx.awake_since, schedule.anchor) and time < ctx.now - _LATE_SECONDS
        )

    if rules.catch_up == wire.CATCH_UP_ALL and was_missed(first):
        schedule.next_at = schedule.time_after(due[-1])
        for time in fresh:
            _queue(schedule, Tick(time), store)
        return

    schedule.next_at = schedule.time_after(last)
    for time in fresh:
        if time < last:
            more = f", as were all until {_iso(last)}" if time == due[-1] else ""
            _skip(time, f"it was missed while the server was away{more}", store)

    if last in taken:
        return
    if rules.catch_up == wire.CATCH_UP_NONE and was_missed(last):
        _skip(last, "it was missed, and catch_up is none", store)
    else:
        _apply_overlap(schedule, Tick(last), store, ctx)


def _apply_overlap(schedule: Schedule, tick: Tick, store: TickStore, ctx: DecisionContext) -> None:
    """Start, queue or skip a tick, following the schedule's `overlap` rule."""
    overlap = schedule.timing.overlap
    if overlap == wire.OVERLAP_QUEUE:
        _queue(schedule, tick, store)
        return

    earlier = [] if overlap == wire.OVERLAP_ALLOW else store.open_run_ids()
    if earlier and overlap != wire.OVERLAP_REPLACE:
        _skip(tick.scheduled_for, f"run {earlier[0]} was still open", store)
    elif schedule.queued_count and not earlier and overlap != wire.OVERLAP_ALLOW:
        _queue(schedule, tick, store)
    else:
        uncancelled = store.uncancelled_runs() if earlier else []
        for run in filter(None, uncancelled):
            control.cancel(run, ctx)
        if None in uncancelled:
            # Some open runs are not loaded in this transaction. The tick stays due, so that a later transaction
            # cancels them.
            schedule.next_at = tick.scheduled_for
        else:
            _start(schedule, tick, store, ctx)


def _start(schedule: Schedule, tick: Tick, store: TickStore, ctx: DecisionContext) -> None:
    cost_before = ctx.changes.cost
    try:
        run = starting.start(schedule.app, pipeline_pb2.Pipeline.FromString(store.pipeline()), ctx)
    except (InvalidRequest, DecodeError) as error:
        tick.outcome, tick.reason = TickOutcome.FAILED, truncation.cut(str(error), limits.KIB)
    else:
        # A schedule that the first release stored has only an estimate of this cost until its first start.
        schedule.pipeline_cost = ctx.changes.cost - cost_before
        run.schedule, run.scheduled_for = schedule.name, tick.scheduled_for
        tick.outcome, tick.run_id = TickOutcome.STARTED, run.id
    store.record(tick)


def _queue(schedule: Schedule, tick: Tick, store: TickStore) -> None:
    schedule.queued_count += 1
    store.record(tick)


def _skip(time: float, reason: str, store: TickStore) -> None:
    store.record(Tick(time, outcome=TickOutcome.SKIPPED, reason=reason))


def _iso(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S} UTC"


def view(schedule: Schedule) -> wire.ScheduleView:
    return wire.ScheduleView(
        name=schedule.name,
        pipeline_name=schedule.pipeline_name,
        timing=schedule.timing,
        paused=schedule.paused,
        next_at=None if schedule.next_at is None else datetime.fromtimestamp(schedule.next_at, UTC),
        queued_ticks=schedule.queued_count,
    )

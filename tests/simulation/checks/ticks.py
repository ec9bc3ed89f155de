"""No tick starts twice or is lost, and each follows its schedule's rules for overlap and catching up."""

import math
from collections import Counter

from perdure.v1 import schedule_service_pb2 as wire
from perdure_server.engine.commands.schedule_commands import Backfill, Delete, Pause, Resume, Trigger
from tests.simulation.timeline import require
from tests.simulation.workload import APP

# The engine records only this many of a series of missed ticks. The last tick's record stands for the rest.
_MOST_RECORDED = 100


def check(stored, commit, applied, clock, tally, *, after_downtime):
    for name, schedule in commit.schedules.items():
        commands = applied[APP, name]
        ticks = {key: tick for key, tick in stored.ticks.items() if key[0] == name}
        changed = {key: commit.former_ticks[key] for key in commit.ticks if key[0] == name}

        _check_starts(commit, schedule, ticks, changed, commands)
        _check_none_is_lost(commit.former_schedules[name], schedule, ticks, commands, clock)
        for key, former in changed.items():
            tick = ticks[key]
            if tick.trigger_id:
                tally["ticks triggered"] += 1
                continue

            tally[f"ticks {tick.outcome.lower()}"] += 1
            if former is None and not tick.backfilled:
                _check_catch_up(schedule, tick, clock, tally, after_downtime)
            if tick.outcome == "STARTED":
                _check_overlap(stored, schedule, tick, tally)
                _check_order(schedule, tick, former, ticks)
                tally["ticks backfilled"] += tick.backfilled
            elif tick.outcome == "SKIPPED":
                _check_skip(stored, commit, schedule, tick, clock)

    for (name, _, _), tick in commit.ticks.items():
        require(name in commit.schedules, "a tick changed without its schedule:", name, tick)
    for run in _new_runs(commit):
        is_deleted = any(isinstance(each, Delete) for each in applied[APP, run.schedule])
        require(run.schedule in commit.schedules or is_deleted, "a run has no schedule:", run.id)


def _check_starts(commit, schedule, ticks, changed, commands):
    for key, former in changed.items():
        was = former and former.outcome
        require(was != "STARTED", "a tick that had started was used again:", key, ticks[key].outcome)
        require(was != "QUEUED" or ticks[key].outcome != "SKIPPED", "a queued tick was dropped:", key)

    started = sorted((ticks[key].run_id, key[1]) for key in changed if ticks[key].outcome == "STARTED")
    runs = sorted((run.id, run.scheduled_for) for run in _new_runs(commit) if run.schedule == schedule.name)
    require(started == runs, "the new runs are not those of the ticks:", runs, started)

    triggers = sum(isinstance(each, Trigger) for each in commands)
    require(triggers == sum(bool(key[2]) for key in changed), "a trigger did not start one run:", triggers)

    queued = Counter(tick.outcome for tick in ticks.values())["QUEUED"]
    require(schedule.queued_count == queued, "a schedule miscounts its queue:", schedule.queued_count, queued)


def _check_none_is_lost(former, schedule, ticks, commands, clock):
    has_pause_changed = any(isinstance(each, Pause | Resume) for each in commands)
    require(schedule.paused == (schedule.next_at is None), "a schedule's next time ignores its pause")
    if former is not None and not has_pause_changed:
        require(schedule.paused == former.paused, "a schedule's pause changed unasked")
        passed = [] if former.paused else _times(schedule, former.next_at, schedule.next_at)[:-1]
        # If a later tick is due already, the last that was passed is just another missed one.
        is_behind = (
            schedule.timing.catch_up == wire.CATCH_UP_LATEST and (schedule.next_at or math.inf) <= clock
        )
        for time in {*passed[:_MOST_RECORDED], *([] if is_behind else passed[-1:])}:
            require((schedule.name, time, "") in ticks, "a tick was lost:", time)

    for request in (each.request for each in commands if isinstance(each, Backfill)):
        # A backfill leaves out the times from `next_at` on, which the schedule will reach by itself.
        ahead = min((each.next_at for each in (former, schedule) if each and each.next_at), default=math.inf)
        for time in _times(schedule, request.start.seconds, min(request.end.seconds, clock)):
            outcome = getattr(ticks.get((schedule.name, time, "")), "outcome", None)
            is_left = time >= ahead or has_pause_changed
            require(outcome in ("QUEUED", "STARTED") or is_left, "a backfill left out a tick:", time, outcome)


def _check_catch_up(schedule, tick, clock, tally, after_downtime):
    require(tick.scheduled_for <= clock, "a tick came before its time:", tick)
    if _is_superseded(schedule, tick, clock):
        catches_up = schedule.timing.catch_up == wire.CATCH_UP_ALL
        is_right = catches_up == (tick.outcome != "SKIPPED")
        require(is_right, "a missed tick ignores its schedule's catch_up:", tick)
        tally["ticks caught up" if catches_up else "ticks missed"] += 1
    elif after_downtime and _is_too_late(schedule, tick, clock):
        require(tick.outcome == "SKIPPED", "a missed tick counted though catch_up is none:", tick)


def _check_overlap(stored, schedule, tick, tally):
    others = [run for run in stored.open_runs() if run.schedule == schedule.name and run.id != tick.run_id]
    if schedule.timing.overlap == wire.OVERLAP_ALLOW:
        tally["ticks that overlapped"] += bool(others)
        return

    if schedule.timing.overlap == wire.OVERLAP_REPLACE:
        others = [run for run in others if run.status != "CANCELLING"]
    require(not others, "a tick started while an earlier run was open:", tick, [run.id for run in others])


def _check_order(schedule, tick, former, ticks):
    require(tick.backfilled or not schedule.paused, "a paused schedule started a tick:", tick)
    if former is not None and former.outcome == "QUEUED":
        waiting = (each for each in ticks.values() if each.outcome == "QUEUED")
        earlier = [
            each
            for each in waiting
            if each.scheduled_for < tick.scheduled_for and (each.backfilled or not schedule.paused)
        ]
        require(not earlier, "a queued tick overtook another:", tick, earlier)


def _check_skip(stored, commit, schedule, tick, clock):
    timing = schedule.timing
    # The run that the tick overlapped may have ended later in the same commit, so the commit's runs count as open.
    runs = [*stored.open_runs(), *commit.runs.values()]
    # A large operation is committed some time after its tick, so runs that have ended since then count too.
    # A run that a large operation has ended was open until that one's commit, which is later than its `ended_at`.
    runs += [
        run
        for run in stored.runs.values()
        if run.operation or max(run.ended_at or 0, run.busy_until) >= clock
    ]
    overlaps = timing.overlap == wire.OVERLAP_SKIP and any(run.schedule == schedule.name for run in runs)
    is_right = overlaps or _is_too_late(schedule, tick, clock) or _is_superseded(schedule, tick, clock)
    require(is_right, "a tick was skipped for no reason:", tick)


def _is_too_late(schedule, tick, clock):
    return schedule.timing.catch_up == wire.CATCH_UP_NONE and tick.scheduled_for < clock - 1


def _is_superseded(schedule, tick, clock):
    return round(tick.scheduled_for + schedule.timing.every_seconds, 3) <= clock


def _times(schedule, start, end):
    """Return the schedule's tick times from `start` to `end`, both included."""
    every, anchor = schedule.timing.every_seconds, schedule.anchor
    numbers = range(math.floor((start - anchor) / every), math.ceil((end - anchor) / every) + 1)
    return [time for number in numbers if start <= (time := round(anchor + number * every, 3)) <= end]


def _new_runs(commit):
    return [run for run in commit.runs.values() if run.schedule and commit.former_runs[run.id] is None]

"""Checks that nothing is overdue while no fault is active.

Without these checks, a later sweep or task request would hide a lost wake-up.
"""

from math import inf

from perdure_server.engine.commands.run_commands import AwaitRun
from perdure_server.engine.commands.worker_commands import Lease
from tests.simulation.coordination.callers import EntityCall, RunCall
from tests.simulation.timeline import require

_SLACK_SECONDS = 1
_AFTER_OPERATION_SECONDS = 0.5
# The interval of the sweep, which finds the work that a lost notification would have announced.
_SWEEP_SECONDS = 5
# This is longer than any rate's period or breaker's cooldown in the workload, plus the limiter's next check.
_LONGEST_HOLD = 4


def check(world, clock):
    now, stored = world.timeline.now, world.stored
    if any(server.has_operations for server in world.servers):
        # A run's timers wait while a large operation holds the run, so they may be late just after one.
        world.checks.busy_at = now
    elif "pieces" in world.features and world.faults.counts and world.database.has_busy_runs(clock):
        # A fault can leave a run marked busy until the mark expires, and a clock that jumps back delays the expiry.
        # Count that time as part of the fault.
        world.faults.choose_duration(0)

    if now < world.checks.busy_at + _AFTER_OPERATION_SECONDS:
        return
    if now < world.faults.last_ends_at + _SWEEP_SECONDS * world.database.shared + _SLACK_SECONDS:
        return

    waiting = [
        command
        for server in world.servers
        for command, call in server.calls.items()
        if call.arrived_at < now - _SLACK_SECONDS
    ]
    for command in waiting:
        if isinstance(command, AwaitRun | EntityCall) and command.watched_run:
            run = stored.runs.get(command.watched_run)
            has_ended = run is None or run.status.is_terminal
            is_late = has_ended and world.checks.changed_at[command.watched_run] < now - _SLACK_SECONDS
            require(not is_late, "a caller still waits for a run that has ended:", command.watched_run)

    _check_coordination(world, waiting, clock)
    idle_workers = [command.task_request.handler_set for command in waiting if isinstance(command, Lease)]
    for run in stored.open_runs():
        is_quiet = world.checks.changed_at[run.id] < now - _SLACK_SECONDS
        for stage in stored.stages[run.id].values():
            # A poll's deadline can pass while an attempt is leased. The deadline becomes the stage's timer only
            # when that lease is lost, so the timer of a run that has just changed may be in the past.
            if is_quiet or stage.due_at != stage.deadline:
                require(
                    (stage.due_at or inf) > clock - _SLACK_SECONDS, "a timer is overdue:", run.id, stage.name
                )
            if (
                is_quiet
                and stage.queued_at is not None
                and any(each.can_take(stage.route) for each in idle_workers)
            ):
                require(stage.limiter, "a stage is queued while a worker is idle:", run.id, stage.name)

    if idle_workers and world.checks.limiters_update_at_once:
        _check_limiters(world)
    for schedule in stored.schedules.values():
        _check_schedule(world, schedule, clock)


def check_leases(commit, clock, lease_seconds):
    """Check that a new or renewed lease expires within one lease period."""
    for key, stage in commit.stages.items():
        if stage.status == "RUNNING" and stage.due_at != getattr(commit.former_stages[key], "due_at", None):
            lasts = stage.due_at - clock
            require(lasts < lease_seconds + _SLACK_SECONDS, "a lease lasts too long:", key, round(lasts, 3))


def _check_coordination(world, waiting, clock):
    stored, changed_at, long_ago = world.stored, world.checks.changed_at, world.timeline.now - _SLACK_SECONDS
    for run in stored.runs.values():
        is_overdue = (run.follow_up_at or inf) < clock - _SLACK_SECONDS and changed_at[run.id] < long_ago
        require(not is_overdue, "a follow-up is overdue:", run.id)
    for queue in stored.queues.values():
        require(not (queue.is_due and max(changed_at.values()) < long_ago), "a queue is overdue:", queue)
    for command in waiting:
        if isinstance(command, RunCall) and changed_at.get(command.watched_run, inf) < long_ago:
            calls = stored.signals.get(command.watched_run, {}).values()
            is_open = any(each.id == command.request.id and each.call == "OPEN" for each in calls)
            require(is_open, "a caller still waits for a call that is not open:", command.request.id)


def _check_schedule(world, schedule, clock):
    require((schedule.next_at or inf) > clock - _SLACK_SECONDS, "a tick is overdue:", schedule.next_at)

    long_ago = world.timeline.now - _SLACK_SECONDS
    is_idle = world.checks.changed_at[schedule.name] < long_ago and all(
        run.status.is_terminal and world.checks.changed_at[run.id] < long_ago
        for run in world.stored.runs.values()
        if run.schedule == schedule.name
    )
    is_neglected = schedule.queued_count and not schedule.paused and is_idle
    require(not is_neglected, "ticks are queued while their schedule has no open run:", schedule.name)


def _check_limiters(world):
    quiet_since = max([world.faults.last_ends_at + _SWEEP_SECONDS, *world.checks.changed_at.values()])
    if world.timeline.now < quiet_since + _LONGEST_HOLD:
        return

    stages = [stage for run in world.stored.open_runs() for stage in world.stored.stages[run.id].values()]
    if not any(stage.status == "RUNNING" for stage in stages):
        held = [(stage.name, stage.limiter) for stage in stages if stage.limiter]
        require(not held, "stages are held while nothing runs:", held)

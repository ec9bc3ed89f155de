"""Serves runs round-robin, so that a run with many ready stages does not delay a run with few.

There are two levels of queue. Workers are served from a *shared queue* for each route, or for each limiter if a
policy holds the stage. A stage is in a shared queue while its `queued_at` is set, and is ordered by that time. Each
run also has a `RunQueue` of its READY stages for each route, priority and limiter, and only the first of those
stages is in the shared queue. When that stage leaves, the run's next stage joins at the back.
"""

from perdure._shared.enums import StageStatus
from perdure_server.core.decision import DecisionContext
from perdure_server.core.model.run import Run, RunQueue
from perdure_server.core.model.stage import RunQueueKey, Stage


def join(run: Run, stage: Stage, queued_at: float) -> None:
    """Add a READY stage to its run's queue, and to the shared queue if it is first. The run must not be paused."""
    # A stage whose lease expired goes straight to the shared queue. It has already waited once, and waiting behind
    # other stages would undo the random spacing of its backoff.
    if stage.lease is not None:
        stage.queued_at = queued_at
    elif first(run, key := stage.run_queue_key) is None:
        stage.queued_at = queued_at
        run.run_queues[key] = RunQueue(stage.position)
    else:
        run.run_queues[key].behind.append(stage.position)


def index(run: Run, stage: Stage) -> None:
    """Put a READY stage that was read from its row back in its run's queue."""
    queue = run.run_queues.setdefault(stage.run_queue_key, RunQueue(stage.position))
    if stage.queued_at is None:
        queue.behind.append(stage.position)
    else:
        queue.first = stage.position


def leave(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """Take the stage out of the shared queue. If it was first in its run's queue, the next stage joins instead."""
    stage.queued_at = None
    queue = run.run_queues.get(key := stage.run_queue_key)
    if queue is None or queue.first != stage.position:
        return

    while queue.behind and not run.paused:
        following = run.stages.get(queue.behind.popleft())
        if following is not None and following is not stage and _is_behind(following, key):
            following.queued_at, queue.first = ctx.now, following.position
            ctx.touch(run, following)
            return
    del run.run_queues[key]


def move_to_limiter(run: Run, stage: Stage, limiter: str, ctx: DecisionContext) -> None:
    """Move a queued stage to a limiter's queue, or back to its route's queue if `limiter` is empty."""
    queued_at = stage.queued_at or ctx.now
    leave(run, stage, ctx)
    stage.limiter = limiter
    join(run, stage, queued_at)
    ctx.touch(run, stage)


def move_to_route(run: Run, stage: Stage, route: str, ctx: DecisionContext) -> None:
    """Move a queued stage to another route's queue, where it keeps its place in time."""
    queued_at = stage.queued_at or ctx.now
    leave(run, stage, ctx)
    stage.route, stage.limiter = route, ""
    join(run, stage, queued_at)
    ctx.touch(run, stage)


def first(run: Run, key: RunQueueKey) -> Stage | None:
    """Return the first stage of the run's queue with this key, if that stage is in the shared queue."""
    queue = run.run_queues.get(key)
    found = None if queue is None else run.stages.get(queue.first)
    is_first = found is not None and found.queued_at is not None and found.lease is None
    return found if found is not None and is_first and found.run_queue_key == key else None


def _is_behind(stage: Stage, key: RunQueueKey) -> bool:
    """Return whether the stage is still waiting in its run's queue with this key."""
    return stage.status is StageStatus.READY and stage.queued_at is None and stage.run_queue_key == key

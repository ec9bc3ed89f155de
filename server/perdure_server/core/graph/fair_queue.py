"""Fairness. A run's ready stages stand in line, and only the first of each line is in a queue.

When that one leaves, the next joins the queue at the back. So runs take turns, whatever their size. The
queue is their handler's or, for stages that a policy holds, their limiter's.
"""

from perdure._shared.enums import StageStatus
from perdure_server.core.decision import DecisionContext
from perdure_server.core.model.run import Run, RunQueue
from perdure_server.core.model.stage import RunQueueKey, Stage


def join(run: Run, stage: Stage, queued_at: float) -> None:
    """The stage is READY in a run that is not paused."""
    # One that lost its lease has had its turn, and must not lose the spacing of its backoff.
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
    """Take the stage out of its queue, and let the next in its line have a place there."""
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
    """Move a queued stage to a limiter."""
    queued_at = stage.queued_at or ctx.now
    leave(run, stage, ctx)
    stage.limiter = limiter
    join(run, stage, queued_at)
    ctx.touch(run, stage)


def first(run: Run, key: RunQueueKey) -> Stage | None:
    queue = run.run_queues.get(key)
    found = None if queue is None else run.stages.get(queue.first)
    is_first = found is not None and found.queued_at is not None and found.lease is None
    return found if found is not None and is_first and found.run_queue_key == key else None


def _is_behind(stage: Stage, key: RunQueueKey) -> bool:
    return stage.status is StageStatus.READY and stage.queued_at is None and stage.run_queue_key == key

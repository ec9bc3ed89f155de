"""The notifications that servers on one database send each other after a commit.

A notification only tells other servers to look sooner. Correctness never depends on one: it may be lost, late or
repeated, because every server also searches the database for work regularly (`engine/sweep_timer.py`).
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf
from typing import Any

from perdure_server.core.policies.limiter import HAS_CAPACITY
from perdure_server.engine.cluster.rechecks import PendingRechecks
from perdure_server.engine.commands.base import Command
from perdure_server.engine.dispatch.task_requests import Queue
from perdure_server.engine.transaction import Transaction
from perdure_server.engine.waiters import CALL_ANSWERED, RUN_CHANGED, RUN_ENDED, Waiters

# One notification: its kind, followed by plain JSON values that depend on the kind.
Item = tuple[Any, ...]

# The kinds of item, beside those of `waiters.py`. Servers of other releases read these strings too. QUEUED says
# that a queue has stages that no worker has taken. Its values are the application and the route.
QUEUED = "queued"
# A limiter has capacity again, and stages are waiting in its queue. The values are the application, the limiter and the
# route.
LIMITER_HAS_CAPACITY = "has_capacity"
# A timer, a follow-up or a limiter is due at the given time.
DUE = "due"
# A schedule may have changed.
SCHEDULES = "schedules"
# The server ended an attempt that a worker may still be running. The values are the attempt's key.
STOPPED = "stopped"
# Notifications may have been missed, so the receiver should search the database for all kinds of work.
SWEEP = "sweep"


def of_transaction(txn: Transaction) -> Iterator[Item]:
    """Yield the notifications that a committed transaction gives rise to."""
    changes = txn.ctx.changes
    yield from ((QUEUED, *queue) for queue in txn.left_queued)
    for run in changes.runs.values():
        yield (RUN_ENDED if run.status.is_terminal else RUN_CHANGED, run.id)
    yield from ((CALL_ANSWERED, *call) for call in changes.answered)
    yield from ((STOPPED, *key) for key, attempt in changes.attempts.items() if not attempt.was_reported)

    times = [stage.due_at for stage in changes.stages if stage.due_at is not None]
    times += [run.follow_up_at for run in changes.runs.values() if run.follow_up_at is not None]
    for limiter in txn.limiters.taken.values():
        if limiter.due_at == HAS_CAPACITY:
            yield from (
                (LIMITER_HAS_CAPACITY, limiter.app, limiter.name, route) for route in limiter.held_routes
            )
        elif limiter.held_routes:
            times.append(limiter.due_at)
    if times:
        yield (DUE, min(times))
    if txn.schedules:
        yield (SCHEDULES,)


class ReceiveNotifications(Command[None]):
    """Carries another server's notifications to the commit loop. This command is never answered."""

    def __init__(self, items: list[Item]) -> None:
        super().__init__("")
        self.items = items

    def answer(self, txn: Transaction) -> None:
        return None


@dataclass(slots=True)
class RemoteChanges:
    """The background work that other servers' notifications have announced."""

    queues: list[Queue] = field(default_factory=list)
    limiters_with_capacity: list[Item] = field(default_factory=list)
    due: float = inf
    schedules_changed: bool = False
    needs_sweep: bool = False


def read(items: list[Item], waiters: Waiters, rechecks: PendingRechecks) -> RemoteChanges:
    """Add the affected waiters to `rechecks`, and return the announced background work.

    Unknown kinds are ignored, so that a newer release can add kinds.
    """
    changes = RemoteChanges()
    for kind, *values in items:
        if kind in (RUN_CHANGED, RUN_ENDED):
            for topic in {RUN_CHANGED, kind}:
                rechecks.commands |= dict.fromkeys(waiters.waiting_for((topic, values[0])))
        elif kind == CALL_ANSWERED:
            rechecks.commands |= dict.fromkeys(waiters.waiting_for((kind, *values)))
        elif kind == STOPPED and waiters.waiting_for(key := (values[0], values[1], values[2])):
            rechecks.attempts[key] = None
        elif kind == QUEUED:
            changes.queues.append(Queue(*values))
        elif kind == LIMITER_HAS_CAPACITY:
            changes.limiters_with_capacity.append(tuple(values))
        elif kind == DUE:
            changes.due = min(changes.due, values[0])
        changes.schedules_changed |= kind == SCHEDULES
        changes.needs_sweep |= kind == SWEEP
    return changes

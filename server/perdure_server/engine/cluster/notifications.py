"""What servers on one database tell each other after a commit. It is only a hint: a sweep finds the same."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from math import inf
from typing import Any

from perdure_server.core.changes import AttemptKey
from perdure_server.core.policies.limiter import HAS_CAPACITY
from perdure_server.engine.commands.base import Command
from perdure_server.engine.dispatch.task_requests import Queue
from perdure_server.engine.transaction import Transaction
from perdure_server.engine.waiters import RUN_CHANGED, RUN_ENDED, Waiters

# Each is its kind, and then what it is about, in plain JSON values.
Item = tuple[Any, ...]

QUEUED, LIMITER_HAS_CAPACITY, DUE, SCHEDULES, STOPPED, SWEEP = (
    "queued",
    "ajar",
    "due",
    "schedules",
    "stopped",
    "sweep",
)

_RECHECKS_PER_TRANSACTION = 1_000


def of_transaction(txn: Transaction) -> Iterator[Item]:
    changes = txn.ctx.changes
    yield from ((QUEUED, *queue) for queue in txn.left_queued)
    for run in changes.runs.values():
        yield (RUN_ENDED if run.status.is_terminal else RUN_CHANGED, run.id)
    yield from ((STOPPED, *key) for key, attempt in changes.attempts.items() if attempt.result_digest is None)

    times = [stage.due_at for stage in changes.stages if stage.due_at is not None]
    for limiter in txn.limiters.taken.values():
        if limiter.due_at == HAS_CAPACITY:
            yield from (
                (LIMITER_HAS_CAPACITY, limiter.app, limiter.name, handler) for handler in limiter.held
            )
        elif limiter.held:
            times.append(limiter.due_at)
    if times:
        yield (DUE, min(times))
    if txn.schedules:
        yield (SCHEDULES,)


class ReceiveNotifications(Command[None]):
    """Brings another server's news to the commit loop. It gets no answer."""

    def __init__(self, items: list[Item]) -> None:
        super().__init__("")
        self.items = items

    def answer(self, txn: Transaction) -> None:
        return None


class PendingRechecks:
    """The waiting commands that may have their answer by now, because of what another server did."""

    def __init__(self) -> None:
        # As ordered sets. A step looks into the first few of each.
        self.commands: dict[Command[Any], None] = {}
        self.attempts: dict[AttemptKey, None] = {}
        self._locked_attempts: list[AttemptKey] = []
        self._in_progress: tuple[list[Command[Any]], list[AttemptKey]] = ([], [])

    def __bool__(self) -> bool:
        return bool(self.commands or self.attempts)

    def add_all(self, waiters: Waiters) -> None:
        self.commands |= dict.fromkeys(waiters.run_waiters())
        self.attempts |= dict.fromkeys(waiters.watched_attempts())

    def recheck(self, txn: Transaction, waiters: Waiters) -> list[Command[Any]]:
        """Tell the step which attempts have ended, and return the commands that are to be asked again."""
        commands, attempts = (
            list(islice(self.commands, _RECHECKS_PER_TRANSACTION)),
            list(islice(self.attempts, _RECHECKS_PER_TRANSACTION)),
        )
        self._in_progress = (commands, attempts)
        ended = [key for key, attempt in txn.attempts(attempts).items() if not attempt.result_digest]
        txn.loader.load_if_free(dict.fromkeys(run_id for run_id, _, _ in ended))
        txn.ended_elsewhere = {key for key in ended if key[0] not in txn.locked}
        self._locked_attempts = [key for key in ended if key[0] in txn.locked]
        return [command for command in commands if command in waiters]

    def note_commit(self) -> None:
        (commands, attempts), self._in_progress = self._in_progress, ([], [])
        for command in commands:
            self.commands.pop(command, None)
        for key in attempts:
            self.attempts.pop(key, None)
        if attempts:
            self.attempts |= dict.fromkeys(self._locked_attempts)


@dataclass(slots=True)
class RemoteChanges:
    queues: list[Queue] = field(default_factory=list)
    limiters_with_capacity: list[Item] = field(default_factory=list)
    due: float = inf
    schedules_changed: bool = False
    needs_sweep: bool = False


def read(items: list[Item], waiters: Waiters, rechecks: PendingRechecks) -> RemoteChanges:
    """Add to `doubts` what concerns waiting commands, and return the rest. A kind that is unknown is passed over."""
    changes = RemoteChanges()
    for kind, *values in items:
        if kind in (RUN_CHANGED, RUN_ENDED):
            for topic in {RUN_CHANGED, kind}:
                rechecks.commands |= dict.fromkeys(waiters.waiting_for((topic, values[0])))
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

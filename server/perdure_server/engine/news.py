"""What servers on one database tell each other after a commit. It is only a hint: a sweep finds the same."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf
from typing import Any

from perdure_server.core.gates import AJAR
from perdure_server.core.moment import AttemptKey
from perdure_server.engine.commands import Command
from perdure_server.engine.parking import RUN_CHANGED, RUN_ENDED, Parking
from perdure_server.engine.polls import Queue
from perdure_server.engine.step import Step

# Each is its kind, and then what it is about, in plain JSON values.
Item = tuple[Any, ...]

QUEUED, GATE_AJAR, DUE, SCHEDULES, STOPPED, SWEEP = "queued", "ajar", "due", "schedules", "stopped", "sweep"


def of_step(step: Step) -> Iterator[Item]:
    changes = step.moment.changes
    yield from ((QUEUED, *queue) for queue in step.left_queued)
    for run in changes.runs.values():
        yield (RUN_ENDED if run.status.is_terminal else RUN_CHANGED, run.id)
    yield from ((STOPPED, *key) for key, attempt in changes.attempts.items() if attempt.result_digest is None)

    times = [stage.due_at for stage in changes.stages if stage.due_at is not None]
    for gate in step.gates.taken.values():
        if gate.due_at == AJAR:
            yield from ((GATE_AJAR, gate.app, gate.name, handler) for handler in gate.held)
        elif gate.held:
            times.append(gate.due_at)
    if times:
        yield (DUE, min(times))
    if step.schedules:
        yield (SCHEDULES,)


class Hear(Command[None]):
    """Brings another server's news to the commit loop. It gets no answer."""

    def __init__(self, items: list[Item]) -> None:
        super().__init__("")
        self.items = items

    def answer(self, step: Step) -> None:
        return None


@dataclass(slots=True)
class Doubts:
    """The waiting commands that may have their answer by now, because of what another server did."""

    waiters: set[Command[Any]] = field(default_factory=set)
    attempts: set[AttemptKey] = field(default_factory=set)

    def __bool__(self) -> bool:
        return bool(self.waiters or self.attempts)


@dataclass(slots=True)
class News:
    queues: list[Queue] = field(default_factory=list)
    ajar: list[Item] = field(default_factory=list)
    due: float = inf
    about_schedules: bool = False
    calls_for_a_sweep: bool = False


def read(items: list[Item], parking: Parking, doubts: Doubts) -> News:
    """Add to `doubts` what concerns waiting commands, and return the rest. A kind that is unknown is passed over."""
    news = News()
    for kind, *about in items:
        if kind in (RUN_CHANGED, RUN_ENDED):
            for topic in {RUN_CHANGED, kind}:
                doubts.waiters.update(parking.waiting_for((topic, about[0])))
        elif kind == STOPPED and parking.waiting_for(key := (about[0], about[1], about[2])):
            doubts.attempts.add(key)
        elif kind == QUEUED:
            news.queues.append(Queue(*about))
        elif kind == GATE_AJAR:
            news.ajar.append(tuple(about))
        elif kind == DUE:
            news.due = min(news.due, about[0])
        news.about_schedules |= kind == SCHEDULES
        news.calls_for_a_sweep |= kind == SWEEP
    return news

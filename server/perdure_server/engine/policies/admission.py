"""Holds stages to their policies' limits. A held stage waits in its gate's own queue, in nobody's way."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from math import inf
from typing import NamedTuple

from perdure._shared.enums import StageStatus
from perdure_server.core.attempts import stopping, tokens
from perdure_server.core.graph import fair_queue
from perdure_server.core.model.run import Run, Stage
from perdure_server.core.policies import limiter
from perdure_server.core.policies.limiter import AJAR, Gate
from perdure_server.core.policies.rules import Policy
from perdure_server.engine.dispatch.task_requests import Queue
from perdure_server.engine.transaction import Step
from perdure_server.store import bulk, row_format, tables
from perdure_server.store.queries import policies, reads
from perdure_server.store.queries.policies import GateKey
from perdure_server.store.queries.reads import Queued

_DUE_PER_STEP = 200
_AJAR_PER_QUEUE = 20
_AJAR_READ_PER_STEP = 2_000
# How soon a gate is looked at again, when its stages are waiting for another gate.
_SECOND_LOOK_SECONDS = 2
_EMPTY_KEPT_SECONDS = 30


class _Departure(NamedTuple):
    """The end of an attempt, for one gate."""

    gate: GateKey
    policy: Policy
    attempt_name: str
    # What it tells a breaker.
    is_healthy: bool | None
    # If its handler has yet to stop: that handler, and when its lease expires.
    stopping: tuple[str, float] | None = None
    # The database may have lost it, so its gate is audited instead of being told.
    is_doubtful: bool = False


@dataclass(slots=True)
class _Round:
    """What is learnt in one step, which counts only if that is committed."""

    untold: list[_Departure] = field(default_factory=list)
    audited: set[GateKey] = field(default_factory=set)
    # A gate and a handler, whose stages there are all stopped by another gate.
    stopped: set[tuple[GateKey, str]] = field(default_factory=set)
    ajar: dict[GateKey, list[str]] = field(default_factory=dict)


class Admission:
    def __init__(self) -> None:
        # By queue, as ordered sets: the gates that may have both room and stages waiting.
        self.ajar: dict[Queue, dict[str, None]] = {}
        self._next_due = -inf
        # Those gates are read a page in each step: whether to begin again, and where the present pass has got to.
        self._must_read_ajar = True
        self._read_after: GateKey | None = None
        # Ends of attempts that their gates have not been told of, because another server had them locked.
        self._untold: list[_Departure] = []
        self._round = _Round()

    @property
    def next_due(self) -> float:
        return -inf if self._untold or self._must_read_ajar or self._read_after else self._next_due

    def forget(self) -> None:
        self._next_due, self._must_read_ajar = -inf, True

    def distrust(self) -> None:
        self._untold = [departure._replace(is_doubtful=True) for departure in self._untold]

    def note_due(self, time: float) -> None:
        self._next_due = min(self._next_due, time)

    def begin(self, step: Step, *, with_due: bool) -> None:
        """Tell the gates of the attempts that have ended, and perhaps look at those that are due."""
        self._round = _Round()
        if with_due and (self._must_read_ajar or self._read_after):
            self._read_ajar(step)
        moment, departures = step.moment, [*self._untold, *_departures(step)]
        due = self._due_gates(step) if with_due and moment.now >= self._next_due else []
        if not departures and not due:
            return

        step.gates.take({*due, *(departure.gate for departure in departures)})
        for departure in departures:
            if (gate := step.gates.taken.get(departure.gate)) is None:
                self._round.untold.append(departure)
            elif departure.is_doubtful:
                due.append(departure.gate)
            else:
                gate.leave(departure.policy, departure.attempt_name, departure.is_healthy, moment.now)
                if departure.stopping:
                    gate.keep_place(departure.attempt_name, *departure.stopping)

        self._round.audited = step.gates.taken.keys() & due
        _audit(step, [step.gates.taken[key] for key in self._round.audited])
        for gate in step.gates.taken.values():
            if gate.held and gate.room(moment.policies.of_gate(gate.app, gate.name), moment.now):
                self.note_ajar(gate.app, gate.name, gate.held)

    def note_ajar(self, app: str, gate: str, handlers: Iterable[str]) -> None:
        for handler in handlers:
            self.ajar.setdefault(Queue(app, handler), {})[gate] = None

    def candidates(self, step: Step, queue: Queue, limit: int, excluded: list[str]) -> Iterator[Queued]:
        """The first stages at some of the queue's gates that have room. The gates take turns."""
        ajar, moment = self.ajar[queue], step.moment
        names = list(islice(ajar, _AJAR_PER_QUEUE))
        step.gates.take((queue.app, name) for name in names)

        for name in names:
            ajar[name] = ajar.pop(name)
            gate = step.gates.taken.get((queue.app, name))
            if gate and (room := gate.room(moment.policies.of_gate(queue.app, name), moment.now)):
                found = reads.queued(step.connection, *queue, name, int(min(room, limit)), excluded)
                if not found and not excluded and queue.handler in gate.held:
                    gate.held.remove(queue.handler)
                yield from found

    def gates_for(self, step: Step, coming: Iterable[Queued]) -> set[GateKey]:
        """Those of these stages, where their runs are at hand."""
        keys = set()
        for queued in coming:
            if (run := step.runs.get(queued.run_id)) and (stage := run.stages.get(queued.position)):
                keys.update([(run.app, name) for name in step.moment.policies.ruling(run, stage).gates])
        return keys

    def admits(self, step: Step, run: Run, stage: Stage, its_gates: Mapping[str, Policy]) -> bool:
        """If not, the stage is now held, unless it has to stay where it is for the moment."""
        taken, moment = step.gates.taken, step.moment
        if stage.gate and ((run.app, stage.gate), stage.handler) in self._round.stopped:
            return False
        if step.gates.locked and any((run.app, name) in step.gates.locked for name in its_gates):
            return False

        shut = [
            name for name, policy in its_gates.items() if not taken[run.app, name].room(policy, moment.now)
        ]
        if not shut or stage.gate in shut:
            return not shut

        # Of two limits that both bind, the narrower keeps the line, so that it doesn't go back and forth.
        present = its_gates.get(stage.gate)
        if present is not None and its_gates[shut[0]].covers(present):
            self._round.stopped.add(((run.app, stage.gate), stage.handler))
        fair_queue.hold(run, stage, shut[0], moment)
        return False

    def note_lease(self, step: Step, run: Run, stage: Stage, its_gates: Mapping[str, Policy]) -> None:
        attempt_name = tokens.attempt_name(run.id, stage.position, stage.attempt_count)
        for name, policy in its_gates.items():
            step.gates.taken[run.app, name].enter(policy, attempt_name, step.moment.now)

    def finish(self, step: Step) -> None:
        """Work out when each gate is next due. It comes before the write."""
        if not step.gates.taken:
            return

        for stage, run in step.moment.changes.stages.items():
            gate = step.gates.taken.get((run.app, stage.gate)) if stage.gate else None
            if gate is not None and stage.handler not in gate.held:
                gate.held.append(stage.handler)

        now = step.moment.now
        for key, gate in step.gates.taken.items():
            due_at = gate.next_look(step.moment.policies.of_gate(*key), now)
            if due_at == AJAR:
                self._round.ajar[key] = [each for each in gate.held if (key, each) not in self._round.stopped]
                if self._round.ajar[key] != gate.held:
                    due_at = now + _SECOND_LOOK_SECONDS
            if due_at is None and key in self._round.audited:
                step.gates.unwanted.add(key)
            gate.due_at = now + _EMPTY_KEPT_SECONDS if due_at is None else due_at

    def note_commit(self, step: Step) -> None:
        self._untold = self._round.untold
        if not step.gates.taken:
            return

        for queue, ajar in list(self.ajar.items()):
            for app, name in step.gates.taken:
                if app == queue.app:
                    ajar.pop(name, None)
            if not ajar:
                del self.ajar[queue]

        for key, handlers in self._round.ajar.items():
            self.note_ajar(*key, handlers)
        for key, gate in step.gates.taken.items():
            if gate.due_at != AJAR and key not in step.gates.unwanted:
                self.note_due(gate.due_at)

    def _read_ajar(self, step: Step) -> None:
        if self._read_after is None:
            self._must_read_ajar = False
        found = policies.ajar_gates(step.connection, self._read_after or ("", ""), _AJAR_READ_PER_STEP)
        for gate in found:
            self.note_ajar(gate.app, gate.name, gate.held)
        self._read_after = (found[-1].app, found[-1].name) if len(found) == _AJAR_READ_PER_STEP else None

    def _due_gates(self, step: Step) -> list[GateKey]:
        earliest = policies.earliest_gates(step.connection, _DUE_PER_STEP + 1)
        due = [(app, name) for due_at, app, name in earliest[:_DUE_PER_STEP] if due_at <= step.moment.now]
        step.gates.take(due)

        later = [due_at for due_at, app, name in earliest if (app, name) not in step.gates.taken]
        self._next_due = min(later, default=step.moment.now if len(earliest) > _DUE_PER_STEP else inf)
        return due


def _departures(step: Step) -> Iterator[_Departure]:
    moment = step.moment
    if not moment.policies:
        return

    for run, stage, attempt in moment.changes.ended:
        if its_gates := moment.policies.ruling(run, stage).gates:
            attempt_name = tokens.attempt_name(run.id, stage.position, attempt.number)
            is_healthy, until = limiter.health(attempt), stopping.ends_at(run, attempt_name, moment)
            for name, policy in its_gates.items():
                place = (stage.handler, until) if until and policy.concurrency is not None else None
                yield _Departure((run.app, name), policy, attempt_name, is_healthy, place)

    for app, attempt_name, names in moment.changes.stopped:
        for name in names:
            if its_policy := moment.policies.of_gate(app, name):
                yield _Departure((app, name), its_policy, attempt_name, None)


def _audit(step: Step, due: Collection[Gate]) -> None:
    """Keep only the leases that are live, and the places of the attempts that are still stopping."""
    places = {tokens.place_of(attempt_name) for gate in due for attempt_name in gate.leases}
    stored = {
        (row[0], row[1]): row_format.to_stage(row)
        for row in bulk.select(step.connection, tables.stages, sorted(places))
    }
    live = {
        tokens.attempt_name(*place, stage.attempt_count)
        for place, stage in stored.items()
        if stage.status is StageStatus.RUNNING
    }
    # The rows of the attempts that this step ends are not written yet.
    live -= {
        tokens.attempt_name(run.id, stage.position, attempt.number)
        for run, stage, attempt in step.moment.changes.ended
    }

    ended = {each: tokens.place_of(each) for gate in due for each in gate.leases if each not in live}
    runs = {run.id: run for run in reads.runs(step.connection, {run_id for run_id, _ in ended.values()})}
    runs |= step.runs
    for gate in due:
        leases, gate.leases, gate.stopping = gate.leases, {}, {}
        for each, is_probe in leases.items():
            run = runs.get(ended[each][0]) if each in ended else None
            if run is not None and (until := stopping.ends_at(run, each, step.moment)):
                gate.keep_place(each, stored[ended[each]].handler if ended[each] in stored else "", until)
            elif each in live:
                gate.leases[each] = is_probe

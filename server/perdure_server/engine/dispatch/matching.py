"""One step's dealing of queued stages. It goes round the polls in turn, so that work spreads over the workers."""

from collections.abc import Iterator, Mapping, Sequence
from heapq import heappop, heappush, nsmallest
from itertools import chain

from perdure_server.core.attempts import leases
from perdure_server.core.graph import fair_queue
from perdure_server.core.model.run import LineKey, Run, Stage
from perdure_server.core.policies.rules import Policy
from perdure_server.engine.dispatch.affinity import Affinity
from perdure_server.engine.dispatch.task_requests import Poll, Queue
from perdure_server.engine.dispatch.tasks import Hand
from perdure_server.engine.policies.admission import Admission
from perdure_server.engine.transaction import Step
from perdure_server.store.queries.reads import Queued

STAGES_PER_STEP = 1_000
_LOCKED_TOGETHER = 100

# The inner dictionaries are ordered sets, with the poll whose turn is next at the front.
Waiting = dict[Queue, dict[Poll, None]]


class Deal:
    def __init__(
        self, step: Step, polls: Waiting, passing: Sequence[Poll], affinity: Affinity, admission: Admission
    ) -> None:
        self.hands: dict[Poll, Hand] = {}
        # How many stages were passed over because another server had their run or their gate locked.
        self.locked_count = 0

        self._step = step
        self._polls = polls
        self._passing = passing
        self._affinity = affinity
        self._admission = admission
        # A heap. Its numbers send a run that has just been served behind all that are as new.
        self._candidates: list[tuple[tuple[int, float, int], Queued, Queue]] = []
        self._full: set[Queue] = set()
        self._count = self._size = 0

    def deal(self, candidates: dict[Queued, Queue]) -> set[Queue]:
        """Return the queues in which stages are left, not counting those at gates."""
        self._candidates = sorted(((*queued[:2], 0), queued, queue) for queued, queue in candidates.items())
        left = []
        changes = self._step.moment.changes
        # Sending a byte costs about a quarter of what storing one does.
        most_cost = changes.cost + self._step.bounds.step

        while self._candidates and changes.cost + self._size // 4 < most_cost:
            _, queued, queue = candidate = heappop(self._candidates)
            if queue in self._full or not self._move_on(queued, queue):
                left.append(candidate)
        return {queue for _, queued, queue in (*left, *self._candidates) if not queued.gate}

    def _move_on(self, queued: Queued, queue: Queue) -> bool:
        """Lease the stage, or hold it at a gate. Return whether it has left its queue."""
        moment = self._step.moment
        while poll := self._choose(queued, queue):
            if (run := self._run_of(queued)) is None:
                self.locked_count += 1
                return False

            # The database's list is from before this step, which may have taken the stage off it.
            stage = run.stages.get(queued.position)
            if stage is None or stage.queued_at is None or stage.gate != queued.gate:
                return True
            if leases.back_off_again(run, stage, moment):
                return True
            if leases.needs_newer_worker(run, stage, poll.menu.offers[queue], moment):
                self._affinity.note_turn(run.id, stage.position, poll.session, 0)
                self._affinity.note_stall(run.id, stage.position)
                return True

            line, its_gates = stage.line_key, self._gates_of(run, stage, poll, queue)
            if its_gates and not self._admission.admits(self._step, run, stage, its_gates):
                if stage.gate == queued.gate:
                    self.locked_count += not stage.gate
                    return False
            elif not self._lease(run, stage, poll, queue):
                continue
            elif its_gates:
                self._admission.note_lease(self._step, run, stage, its_gates)

            self._count += 1
            self._consider_next(run, line, queue)
            return True
        return False

    def _gates_of(self, run: Run, stage: Stage, poll: Poll, queue: Queue) -> Mapping[str, Policy]:
        step = self._step
        if not step.moment.policies:
            return {}

        found = step.moment.policies.ruling(run, stage, is_workflow=poll.menu.offers[queue].workflow).gates
        if untried := [(run.app, name) for name in found if not step.gates.has_tried((run.app, name))]:
            step.gates.take([*untried, *self._admission.gates_for(step, self._coming())])
        return found

    def _lease(self, run: Run, stage: Stage, poll: Poll, queue: Queue) -> bool:
        if (hand := self.hands.get(poll)) is None:
            hand = self.hands[poll] = Hand(poll)

        size = hand.size
        if not hand.take(run, stage, queue, self._step.moment):
            return False

        self._size += hand.size - size
        if stage.workflow is not None:
            self._affinity.note_turn(run.id, stage.position, poll.session, stage.workflow.entry_count)
        return True

    def _consider_next(self, run: Run, line: LineKey, queue: Queue) -> None:
        if following := fair_queue.first(run, line):
            queued = place_of(run, following)
            heappush(self._candidates, ((*queued[:2], self._count), queued, queue))

    def _choose(self, queued: Queued, queue: Queue) -> Poll | None:
        """None leaves the stage for later."""
        waiting = self._polls[queue]
        for next_in_turn in waiting:
            if self._has_room(next_in_turn, queue):
                break
        else:
            self._full.add(queue)
            return None

        if hint := self._affinity.hint(queued):
            for poll in chain(self._passing, waiting):
                if hint.suits(poll) and poll in waiting and self._has_room(poll, queue):
                    return poll
            if hint.is_worth_a_wait(self._step.moment.now - queued.queued_at):
                return None

        # A report is to be answered anyway, so using it spares a waiting call, and the call after that.
        for poll in self._passing:
            is_same_worker = poll.session == next_in_turn.session
            is_no_busier = is_same_worker or self._load(poll) <= self._load(next_in_turn)
            if is_no_busier and poll in waiting and self._has_room(poll, queue):
                return poll

        waiting[next_in_turn] = waiting.pop(next_in_turn)
        return next_in_turn

    def _load(self, poll: Poll) -> int:
        return poll.held + len(self.hands.get(poll, ()))

    def _has_room(self, poll: Poll, queue: Queue) -> bool:
        hand = self.hands.get(poll)
        return hand is None or hand.has_room(queue)

    def _run_of(self, queued: Queued) -> Run | None:
        """None if another server or a large operation has it, or the step has no room to load it."""
        step = self._step
        if queued.run_id not in step.runs and queued.run_id not in step.loader.wanted:
            step.loader.load([queued.run_id, *(each.run_id for each in self._coming())], skip_locked=True)
        return None if queued.run_id in step.locked else step.runs.get(queued.run_id)

    def _coming(self) -> Iterator[Queued]:
        return (queued for _, queued, _ in nsmallest(_LOCKED_TOGETHER, self._candidates))


def place_of(run: Run, stage: Stage) -> Queued:
    assert stage.queued_at is not None
    return Queued(-stage.priority, stage.queued_at, run.id, stage.position, stage.gate)

"""Hands ready stages to waiting workers, in the transaction that made them ready where it can."""

from collections.abc import Sequence
from heapq import heappop, heappush, nsmallest
from itertools import chain

from perdure import _limits as limits
from perdure._enums import StageStatus
from perdure_server.core import leases, lines
from perdure_server.core.model import Run, Stage
from perdure_server.engine.affinity import Affinity
from perdure_server.engine.polls import Poll, Queue
from perdure_server.engine.step import Step
from perdure_server.engine.tasks import Hand
from perdure_server.store import reads
from perdure_server.store.reads import Queued

_GRANTS_PER_STEP = 1_000
_BYTES_PER_STEP = 32 * limits.MIB
_RUNS_LOADED_TOGETHER = 100

# The inner dictionaries are ordered sets, with the poll whose turn is next at the front.
_Waiting = dict[Queue, dict[Poll, None]]


class Dispatcher:
    def __init__(self) -> None:
        self._polls: _Waiting = {}
        # Queues that are known to have no stage in the database, and so need no query.
        self._drained: set[Queue] = set()
        # The other queues, if a poll is waiting on them.
        self._backlogged: set[Queue] = set()
        self._affinity = Affinity()

    @property
    def has_work(self) -> bool:
        """Whether a waiting worker may be able to get something."""
        return bool(self._backlogged)

    def add(self, poll: Poll) -> None:
        for queue in poll.menu.queues:
            self._polls.setdefault(queue, {})[poll] = None
            if queue not in self._drained:
                self._backlogged.add(queue)

    def remove(self, poll: Poll) -> None:
        for queue in poll.menu.queues:
            waiting = self._polls[queue]
            del waiting[poll]
            if not waiting:
                del self._polls[queue]
                self._backlogged.discard(queue)

    def forget(self) -> None:
        """Trust nothing that is remembered of the database."""
        self._drained.clear()
        self._backlogged = set(self._polls)

    def dispatch(self, step: Step, passing: Sequence[Poll], excluded: list[str]) -> None:
        """Grant leases, to the waiting polls and to those that are only `passing` with a report."""
        if not self._backlogged and not passing and not step.moment.changes.stages:
            return

        for poll in passing:
            self.add(poll)
        try:
            candidates, exhausted = self._candidates(step, excluded)
            deal = _Deal(step, self._polls, passing, self._affinity)
            self._note_backlog(drained=exhausted, left=deal.deal(candidates))
        finally:
            for poll in passing:
                self.remove(poll)

        payloads = step.payloads([key for hand in deal.hands.values() for key in hand.payload_keys()])
        step.tasks = {poll: hand.tasks(payloads) for poll, hand in deal.hands.items()}

    def note_ready(self, step: Step) -> None:
        """Remember the stages that this step leaves in the queue."""
        left = set()
        for stage, run in step.moment.changes.stages.items():
            if stage.queued_at is not None:
                left.add(Queue(run.app, stage.handler))
            elif stage.workflow is not None and stage.status is StageStatus.STALLED:
                self._affinity.note_stall(run.id, stage.position)
        self._note_backlog(drained=set(), left=left)

    def _candidates(self, step: Step, excluded: list[str]) -> tuple[dict[Queued, Queue], set[Queue]]:
        """The stages that waiting workers could take, and the queues of which those are all."""
        candidates, exhausted = {}, set()
        for queue in sorted(self._backlogged):
            rooms = (min(poll.room, poll.menu.caps.get(queue, poll.room)) for poll in self._polls[queue])
            limit = min(sum(rooms), _GRANTS_PER_STEP)
            stored = reads.queued(step.connection, *queue, limit + 1, excluded)
            candidates.update(dict.fromkeys(stored, queue))
            if len(stored) <= limit:
                exhausted.add(queue)

        for stage, run in step.moment.changes.stages.items():
            if stage.queued_at is not None and (queue := Queue(run.app, stage.handler)) in self._polls:
                candidates[_place(run, stage)] = queue
        return candidates, exhausted

    def _note_backlog(self, drained: set[Queue], left: set[Queue]) -> None:
        self._drained |= drained
        self._drained -= left
        self._backlogged -= drained
        self._backlogged |= left & self._polls.keys()


class _Deal:
    """One step's dealing. It goes round the polls in turn, so that work spreads over the workers."""

    def __init__(self, step: Step, polls: _Waiting, passing: Sequence[Poll], affinity: Affinity) -> None:
        self.hands: dict[Poll, Hand] = {}
        self._step = step
        self._polls = polls
        self._passing = passing
        self._affinity = affinity
        # A heap. Its numbers send a run that has just been served behind all that are as new.
        self._candidates: list[tuple[tuple[int, float, int], Queued, Queue]] = []
        self._full: set[Queue] = set()
        self._count = self._size = 0

    def deal(self, candidates: dict[Queued, Queue]) -> set[Queue]:
        """Return the queues in which stages are left."""
        self._candidates = sorted(((*queued[:2], 0), queued, queue) for queued, queue in candidates.items())
        left = set()

        while self._candidates and self._count < _GRANTS_PER_STEP and self._size < _BYTES_PER_STEP:
            _, queued, queue = heappop(self._candidates)
            if queue in self._full or not self._lease(queued, queue):
                left.add(queue)
        return left | {queue for _, _, queue in self._candidates}

    def _lease(self, queued: Queued, queue: Queue) -> bool:
        """Return whether the stage has left the queue."""
        moment = self._step.moment
        while poll := self._choose(queued, queue):
            if (run := self._run_of(queued)) is None:
                return False

            # The database's list is from before this step, which may have taken the stage off it.
            stage = run.stages.get(queued.position)
            if stage is None or stage.queued_at is None or leases.back_off_again(run, stage, moment):
                return True

            if (hand := self.hands.get(poll)) is None:
                hand = self.hands[poll] = Hand(poll)
            size = hand.size
            if hand.take(run, stage, queue, moment):
                self._count, self._size = self._count + 1, self._size + hand.size - size
                self._follow_up(run, stage, queue, poll)
                return True
        return False

    def _follow_up(self, run: Run, leased: Stage, queue: Queue, poll: Poll) -> None:
        if leased.workflow is not None:
            self._affinity.note_turn(run.id, leased.position, poll.session, leased.workflow.entry_count)
        if following := lines.first(run, leased):
            queued = _place(run, following)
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
            is_no_busier = poll.session == next_in_turn.session or self._load(poll) <= self._load(
                next_in_turn
            )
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
        """None if another server has it locked."""
        step = self._step
        if queued.run_id not in step.runs and queued.run_id not in step.wanted:
            coming = (each.run_id for _, each, _ in nsmallest(_RUNS_LOADED_TOGETHER, self._candidates))
            step.load([queued.run_id, *coming], skip_locked=True)
        return step.runs.get(queued.run_id)


def _place(run: Run, stage: Stage) -> Queued:
    assert stage.queued_at is not None
    return Queued(-stage.priority, stage.queued_at, run.id, stage.position)

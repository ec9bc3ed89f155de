"""Hands ready stages to waiting workers, in the transaction that made them ready where it can."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import chain

from perdure import _limits as limits
from perdure._enums import StageStatus
from perdure.v1 import worker_service_pb2 as wire
from perdure_server.core import leases
from perdure_server.engine import tasks
from perdure_server.engine.affinity import Affinity
from perdure_server.engine.polls import Poll, Queue
from perdure_server.engine.step import Step
from perdure_server.store import reads
from perdure_server.store.reads import Queued

_GRANTS_PER_STEP = 1_000
_BYTES_PER_STEP = 32 * limits.MIB


@dataclass(slots=True)
class _Share:
    """What one poll gets in this step."""

    stages: list[tuple[Queued, Queue]] = field(default_factory=list)
    per_queue: Counter[Queue] = field(default_factory=Counter)
    size: int = 0


class Dispatcher:
    def __init__(self) -> None:
        # The inner dictionaries are ordered sets, with the poll whose turn is next at the front.
        self._polls: dict[Queue, dict[Poll, None]] = {}
        # Queues that are known to have no ready stage in the database, and so need no query.
        self._drained: set[Queue] = set()
        # The other queues, if a poll is waiting on them.
        self._backlogged: set[Queue] = set()
        self._affinity = Affinity()

    @property
    def has_work(self) -> bool:
        """Whether a waiting worker may be able to get something."""
        return bool(self._backlogged)

    def add(self, poll: Poll) -> None:
        for queue in poll.queues:
            self._polls.setdefault(queue, {})[poll] = None
            if queue not in self._drained:
                self._backlogged.add(queue)

    def remove(self, poll: Poll) -> None:
        for queue in poll.queues:
            waiting = self._polls[queue]
            del waiting[poll]
            if not waiting:
                del self._polls[queue]
                self._backlogged.discard(queue)

    def forget(self) -> None:
        """Trust nothing that is remembered of the database."""
        self._drained.clear()
        self._backlogged = set(self._polls)

    def dispatch(self, step: Step, excluded: list[str]) -> dict[Poll, wire.LeaseResponse]:
        """Grant leases. The caller removes the answered polls once the step is committed."""
        candidates, exhausted = self._candidates(step, excluded)
        shares = self._share_out(sorted(candidates.items()), step.moment.now)

        step.load(
            (queued.run_id for share in shares.values() for queued, _ in share.stages), skip_locked=True
        )
        grants: dict[Poll, list[tasks.Grant]] = {}
        size = 0
        for poll, share in shares.items():
            grants[poll] = self._grant(step, poll, share, candidates)
            size += share.size
            if size > _BYTES_PER_STEP:
                break

        self._note_backlog(drained=exhausted, left=set(candidates.values()))

        payloads = step.payloads(
            [key for granted in grants.values() for grant in granted for key in grant.payload_keys()]
        )
        return {
            poll: wire.LeaseResponse(tasks=[grant.task(payloads) for grant in granted])
            for poll, granted in grants.items()
            if granted
        }

    def note_ready(self, step: Step) -> None:
        """Remember the stages that this step leaves ready."""
        changed = step.moment.changes.stages.items()
        left = {Queue(run.app, stage.handler) for stage, run in changed if stage.queued_at is not None}
        self._note_backlog(drained=set(), left=left)

        for stage, run in changed:
            if stage.status is StageStatus.STALLED:
                self._affinity.note_stall(run.id, stage.position)

    def _candidates(self, step: Step, excluded: list[str]) -> tuple[dict[Queued, Queue], set[Queue]]:
        """The stages that waiting workers could take, and the queues of which those are all."""
        candidates, exhausted = {}, set()
        for queue in sorted(self._backlogged):
            limit = min(sum(poll.rooms[queue] for poll in self._polls[queue]), _GRANTS_PER_STEP)
            stored = reads.queued(step.connection, *queue, limit + 1, excluded)
            candidates.update(dict.fromkeys(stored, queue))
            if len(stored) <= limit:
                exhausted.add(queue)

        for stage, run in step.moment.changes.stages.items():
            if stage.queued_at is not None and (queue := Queue(run.app, stage.handler)) in self._polls:
                candidates[Queued(-stage.priority, stage.queued_at, run.id, stage.position)] = queue
        return candidates, exhausted

    def _share_out(self, candidates: list[tuple[Queued, Queue]], now: float) -> dict[Poll, _Share]:
        """Deal the stages round the polls in turn, so that work spreads over the workers."""
        shares: dict[Poll, _Share] = {}
        full: set[Queue] = set()
        dealt = 0

        for queued, queue in candidates:
            if queue in full:
                continue

            waiting = self._polls[queue]
            with_room = (poll for poll in waiting if _has_room(poll, shares.get(poll), queue))
            if (first := next(with_room, None)) is None:
                full.add(queue)
                continue
            if (poll := self._affinity.choose(queued, chain([first], with_room), now)) is None:
                continue

            waiting[poll] = waiting.pop(poll)
            share = shares.get(poll) or shares.setdefault(poll, _Share())
            share.stages.append((queued, queue))
            share.per_queue[queue] += 1
            if (dealt := dealt + 1) == _GRANTS_PER_STEP:
                break
        return shares

    def _grant(
        self, step: Step, poll: Poll, share: _Share, candidates: dict[Queued, Queue]
    ) -> list[tasks.Grant]:
        """Lease as much of the share as fits in a reply, and strike it from the candidates."""
        granted: list[tasks.Grant] = []
        for queued, queue in share.stages:
            run = step.runs.get(queued.run_id)
            if run is None:
                continue

            # The database's list is from before this step, which may have taken the stage off it.
            stage = run.stages.get(queued.position)
            if (
                stage is not None
                and stage.queued_at is not None
                and not leases.back_off_again(run, stage, step.moment)
            ):
                size = share.size + tasks.least_size(run, stage, poll.offers[queue])
                if granted and size > limits.REPLY_BYTES:
                    break

                token = leases.grant(run, stage, poll.worker_id, poll.offers[queue], step.moment)
                granted.append(tasks.Grant(run, stage, token, limits.REPLY_BYTES - size))
                share.size = size + granted[-1].page.size
                if stage.workflow is not None:
                    self._affinity.note_turn(run.id, stage.position, poll.session, stage.workflow.entry_count)
            del candidates[queued]
        return granted

    def _note_backlog(self, drained: set[Queue], left: set[Queue]) -> None:
        self._drained |= drained
        self._drained -= left
        self._backlogged -= drained
        self._backlogged |= left & self._polls.keys()


def _has_room(poll: Poll, share: _Share | None, queue: Queue) -> bool:
    return share is None or (len(share.stages) < poll.room and share.per_queue[queue] < poll.rooms[queue])

"""One step's dealing of queued stages. It goes round the polls in turn, so that work spreads over the workers."""

from collections.abc import Iterator, Mapping, Sequence
from heapq import heappop, heappush, nsmallest
from itertools import chain

from perdure_server.core.attempts import leases
from perdure_server.core.graph import fair_queue
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import RunQueueKey, Stage
from perdure_server.core.policies.rules import Policy
from perdure_server.engine.dispatch.affinity import Affinity
from perdure_server.engine.dispatch.task_requests import Queue, TaskRequest
from perdure_server.engine.dispatch.tasks import TaskBatch
from perdure_server.engine.policies.admission import Admission
from perdure_server.engine.transaction import Transaction
from perdure_server.store.queries.work_reads import QueuedStage

STAGES_PER_TRANSACTION = 1_000
_LOCKED_TOGETHER = 100

# The inner dictionaries are ordered sets, with the poll whose turn is next at the front.
RequestsByQueue = dict[Queue, dict[TaskRequest, None]]


class Matcher:
    def __init__(
        self,
        txn: Transaction,
        task_requests: RequestsByQueue,
        from_reports: Sequence[TaskRequest],
        affinity: Affinity,
        admission: Admission,
    ) -> None:
        self.batches: dict[TaskRequest, TaskBatch] = {}
        # How many stages were passed over because another server had their run or their limiter locked.
        self.locked_count = 0

        self._txn = txn
        self._task_requests = task_requests
        self._from_reports = from_reports
        self._affinity = affinity
        self._admission = admission
        # A heap. Its numbers send a run that has just been served behind all that are as new.
        self._candidates: list[tuple[tuple[int, float, int], QueuedStage, Queue]] = []
        self._full: set[Queue] = set()
        self._count = self._size = 0

    def match(self, candidates: dict[QueuedStage, Queue]) -> set[Queue]:
        """Return the queues in which stages are left, not counting those at limiters."""
        self._candidates = sorted(((*queued[:2], 0), queued, queue) for queued, queue in candidates.items())
        left = []
        changes = self._txn.ctx.changes
        # Sending a byte costs about a quarter of what storing one does.
        most_cost = changes.cost + self._txn.bounds.transaction

        while self._candidates and changes.cost + self._size // 4 < most_cost:
            _, queued, queue = candidate = heappop(self._candidates)
            if queue in self._full or not self._lease_or_hold(queued, queue):
                left.append(candidate)
        return {queue for _, queued, queue in (*left, *self._candidates) if not queued.limiter}

    def _lease_or_hold(self, queued: QueuedStage, queue: Queue) -> bool:
        """Lease the stage, or hold it at a limiter. Return whether it has left its queue."""
        ctx = self._txn.ctx
        while task_request := self._choose(queued, queue):
            if (run := self._run_of(queued)) is None:
                self.locked_count += 1
                return False

            # The database's list is from before this step, which may have taken the stage off it.
            stage = run.stages.get(queued.position)
            if stage is None or stage.queued_at is None or stage.limiter != queued.limiter:
                return True
            if leases.back_off_again(run, stage, ctx):
                return True
            if leases.needs_newer_worker(run, stage, task_request.handler_set.offers[queue], ctx):
                self._affinity.note_turn(run.id, stage.position, task_request.session, 0)
                self._affinity.note_stall(run.id, stage.position)
                return True

            run_queue, stage_limiters = (
                stage.run_queue_key,
                self._limiters_of(run, stage, task_request, queue),
            )
            if stage_limiters and not self._admission.admits(self._txn, run, stage, stage_limiters):
                if stage.limiter == queued.limiter:
                    self.locked_count += not stage.limiter
                    return False
            elif not self._lease(run, stage, task_request, queue):
                continue
            elif stage_limiters:
                self._admission.note_lease(self._txn, run, stage, stage_limiters)

            self._count += 1
            self._consider_next(run, run_queue, queue)
            return True
        return False

    def _limiters_of(
        self, run: Run, stage: Stage, task_request: TaskRequest, queue: Queue
    ) -> Mapping[str, Policy]:
        txn = self._txn
        if not txn.ctx.policies:
            return {}

        found = txn.ctx.policies.ruling(
            run, stage, is_workflow=task_request.handler_set.offers[queue].workflow
        ).limiters
        if untried := [(run.app, name) for name in found if not txn.limiters.has_tried((run.app, name))]:
            txn.limiters.take([*untried, *self._admission.limiters_for(txn, self._next_candidates())])
        return found

    def _lease(self, run: Run, stage: Stage, task_request: TaskRequest, queue: Queue) -> bool:
        if (batch := self.batches.get(task_request)) is None:
            batch = self.batches[task_request] = TaskBatch(task_request)

        size = batch.size
        if not batch.try_lease(run, stage, queue, self._txn.ctx):
            return False

        self._size += batch.size - size
        if stage.workflow is not None:
            self._affinity.note_turn(run.id, stage.position, task_request.session, stage.workflow.entry_count)
        return True

    def _consider_next(self, run: Run, run_queue: RunQueueKey, queue: Queue) -> None:
        if following := fair_queue.first(run, run_queue):
            queued = as_queued(run, following)
            heappush(self._candidates, ((*queued[:2], self._count), queued, queue))

    def _choose(self, queued: QueuedStage, queue: Queue) -> TaskRequest | None:
        """None leaves the stage for later."""
        waiting = self._task_requests[queue]
        for next_request in waiting:
            if self._has_free_slot(next_request, queue):
                break
        else:
            self._full.add(queue)
            return None

        if last_worker := self._affinity.last_worker(queued):
            for task_request in chain(self._from_reports, waiting):
                if (
                    last_worker.prefers(task_request)
                    and task_request in waiting
                    and self._has_free_slot(task_request, queue)
                ):
                    return task_request
            if last_worker.is_worth_a_wait(self._txn.ctx.now - queued.queued_at):
                return None

        # A report is to be answered anyway, so using it spares a waiting call, and the call after that.
        for task_request in self._from_reports:
            is_same_worker = task_request.session == next_request.session
            is_no_busier = is_same_worker or self._load(task_request) <= self._load(next_request)
            if is_no_busier and task_request in waiting and self._has_free_slot(task_request, queue):
                return task_request

        waiting[next_request] = waiting.pop(next_request)
        return next_request

    def _load(self, task_request: TaskRequest) -> int:
        return task_request.held_tasks + len(self.batches.get(task_request, ()))

    def _has_free_slot(self, task_request: TaskRequest, queue: Queue) -> bool:
        batch = self.batches.get(task_request)
        return batch is None or batch.has_free_slot(queue)

    def _run_of(self, queued: QueuedStage) -> Run | None:
        """None if another server or a large operation has it, or the step has no room to load it."""
        txn = self._txn
        if queued.run_id not in txn.runs and queued.run_id not in txn.loader.wanted:
            txn.loader.load(
                [queued.run_id, *(each.run_id for each in self._next_candidates())], skip_locked=True
            )
        return None if queued.run_id in txn.locked else txn.runs.get(queued.run_id)

    def _next_candidates(self) -> Iterator[QueuedStage]:
        return (queued for _, queued, _ in nsmallest(_LOCKED_TOGETHER, self._candidates))


def as_queued(run: Run, stage: Stage) -> QueuedStage:
    assert stage.queued_at is not None
    return QueuedStage(-stage.priority, stage.queued_at, run.id, stage.position, stage.limiter)

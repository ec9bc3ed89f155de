"""Matches queued stages with task requests, within one transaction.

Stages are taken in order of priority, and then of the time at which they were queued. Task requests are served
round-robin, so that work spreads over the workers, but a workflow prefers the worker that ran its last turn, and quick
tasks go to one worker together. A stage that a policy's limit blocks is *held*: it moves to the queue of that limiter.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from heapq import heappop, heappush, nsmallest
from itertools import chain, islice

from perdure_server.core.attempts import leases
from perdure_server.core.graph import fair_queue, routing, specs
from perdure_server.core.model.route import parse
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import RunQueueKey, Stage
from perdure_server.core.policies.rules import Policy
from perdure_server.engine.dispatch.affinity import Affinity
from perdure_server.engine.dispatch.durations import Durations
from perdure_server.engine.dispatch.task_requests import Queue, TaskRequest
from perdure_server.engine.dispatch.tasks import TaskBatch
from perdure_server.engine.dispatch.waiting_requests import RequestsByQueue
from perdure_server.engine.policies.enforcement import PolicyEnforcer
from perdure_server.engine.transaction import Transaction
from perdure_server.store.queries.work_reads import QueuedStage

STAGES_PER_TRANSACTION = 1_000
# When a candidate stage's run or limiter has to be locked, the runs or limiters of up to this many following candidates
# are locked in the same query.
_LOCKED_TOGETHER = 100
# A quick task looks for room among this many of the newest task requests.
_NEWEST_REQUESTS = 32


class Matcher:
    """The state of matching in one transaction. The result is in `batches`."""

    def __init__(
        self,
        txn: Transaction,
        task_requests: RequestsByQueue,
        from_reports: Sequence[TaskRequest],
        affinity: Affinity,
        durations: Durations,
        enforcer: PolicyEnforcer,
    ) -> None:
        self.batches: dict[TaskRequest, TaskBatch] = {}
        # How many stages were skipped because their run or their limiter was not available to this transaction.
        self.locked_count = 0

        self._txn = txn
        self._task_requests = task_requests
        self._from_reports = from_reports
        self._affinity = affinity
        self._durations = durations
        self._enforcer = enforcer
        # A heap, ordered by negated priority, queueing time and a sequence number. The number puts the next stage of
        # a run that was just served behind the other stages that were queued at the same time.
        self._candidates: list[tuple[tuple[int, float, int], QueuedStage, Queue]] = []
        # The queues for which no task request has a free slot left.
        self._full: set[Queue] = set()
        self._count = self._size = 0

    def match(self, candidates: dict[QueuedStage, Queue]) -> set[Queue]:
        """Lease as many candidates as the workers and the budget allow.

        Return the queues in which stages remain, not counting stages that are held at limiters.
        """
        self._candidates = sorted(((*queued[:2], 0), queued, queue) for queued, queue in candidates.items())
        left = []
        changes = self._txn.ctx.changes
        # A byte that is sent in a task counts as a quarter of a byte that is stored.
        max_cost = changes.cost + self._txn.bounds.transaction

        while self._candidates and changes.cost + self._size // 4 < max_cost:
            _, queued, queue = candidate = heappop(self._candidates)
            if queue in self._full or not self._lease_or_hold(queued, queue):
                left.append(candidate)
        return {queue for _, queued, queue in (*left, *self._candidates) if not queued.limiter}

    def _lease_or_hold(self, queued: QueuedStage, queue: Queue) -> bool:
        """Lease the stage, or move it to a full limiter's queue. Return whether it has left its present queue."""
        ctx = self._txn.ctx
        while task_request := self._choose(queued, queue):
            if (run := self._run_of(queued)) is None:
                self.locked_count += 1
                return False

            # The candidate was read from the database, which does not yet show this transaction's changes. The stage
            # may have left the queue since.
            stage = run.stages.get(queued.position)
            if (
                stage is None
                or stage.queued_at is None
                or (stage.limiter, stage.route) != (queued.limiter, queue.route)
            ):
                return True
            if leases.back_off_again(run, stage, ctx) or self._narrows_route(run, stage, task_request):
                return True
            offer = task_request.handler_set.offer_for(stage)
            if leases.needs_newer_worker(run, stage, offer, ctx):
                self._affinity.note_turn(run.id, stage.position, task_request.session, 0)
                self._affinity.note_stall(run.id, stage.position)
                return True

            run_queue, stage_limiters = stage.run_queue_key, self._limiters_of(run, stage, offer)
            if stage_limiters and not self._enforcer.admits(self._txn, run, stage, stage_limiters):
                if stage.limiter == queued.limiter:
                    self.locked_count += not stage.limiter
                    return False
            elif not self._lease(run, stage, task_request, offer):
                continue
            elif stage_limiters:
                self._enforcer.note_lease(self._txn, run, stage, stage_limiters)

            self._count += 1
            self._consider_next(run, run_queue, queue)
            return True
        return False

    def _narrows_route(self, run: Run, stage: Stage, task_request: TaskRequest) -> bool:
        """If the worker does not fit the stage after all, move the stage to a route without it, and return True."""
        if stage.workflow is None and stage.step is None:
            return False
        origin = specs.read(stage.spec).origin if stage.step else ""
        worker, workers = task_request.handler_set.abilities, partial(self._txn.workers, run.app)
        if (route := routing.narrower_route(run, stage, parse(stage.route), origin, worker, workers)) is None:
            return False

        run_queue, queue = stage.run_queue_key, Queue(run.app, stage.route)
        fair_queue.move_to_route(run, stage, route.text, self._txn.ctx)
        self._consider_next(run, run_queue, queue)
        return True

    def _limiters_of(self, run: Run, stage: Stage, offer: leases.Offer) -> Mapping[str, Policy]:
        """Return the stage's limiters, each with its policy, after trying to lock them."""
        txn = self._txn
        if not txn.ctx.policies:
            return {}

        found = txn.ctx.policies.effective(run, stage, is_workflow=offer.workflow).limiters
        if untried := [(run.app, name) for name in found if not txn.limiters.has_tried((run.app, name))]:
            txn.limiters.take([*untried, *self._enforcer.limiters_for(txn, self._next_candidates())])
        return found

    def _lease(self, run: Run, stage: Stage, task_request: TaskRequest, offer: leases.Offer) -> bool:
        """Lease the stage to the task request. Return False if the task does not fit in the reply."""
        if (batch := self.batches.get(task_request)) is None:
            batch = self.batches[task_request] = TaskBatch(task_request)

        size = batch.size
        if not batch.try_lease(run, stage, offer, self._txn.ctx):
            return False

        self._size += batch.size - size
        if stage.workflow is not None:
            self._affinity.note_turn(run.id, stage.position, task_request.session, stage.workflow.entry_count)
        return True

    def _consider_next(self, run: Run, run_queue: RunQueueKey, queue: Queue) -> None:
        """Add the run's next ready stage as a candidate. It joined the shared queue when the previous stage left."""
        if following := fair_queue.first(run, run_queue):
            queued = as_queued(run, following)
            heappush(self._candidates, ((*queued[:2], self._count), queued, queue))

    def _choose(self, queued: QueuedStage, queue: Queue) -> TaskRequest | None:
        """Return the task request that should get the stage, or None if the stage must stay queued for now."""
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

        # The newest requests are from the workers that were last active, so quick tasks stay with a few of those.
        if (together := self._durations.tasks_together(queue.app, queue.handler)) > 1:
            for task_request in islice(reversed(waiting), _NEWEST_REQUESTS):
                if self._load(task_request) < together and self._has_free_slot(task_request, queue):
                    return task_request

        # Prefer a request that came with a report, unless its worker has more tasks than the next worker in the
        # round-robin. The report needs a reply anyway, so the task travels for free, and no long poll has to be
        # answered and sent again.
        for task_request in self._from_reports:
            is_same_worker = task_request.session == next_request.session
            is_no_busier = is_same_worker or self._load(task_request) <= self._load(next_request)
            if is_no_busier and task_request in waiting and self._has_free_slot(task_request, queue):
                return task_request

        waiting[next_request] = waiting.pop(next_request)
        return next_request

    def _load(self, task_request: TaskRequest) -> int:
        """Return how many tasks the worker has, including those leased to it in this transaction."""
        return task_request.held_tasks + len(self.batches.get(task_request, ()))

    def _has_free_slot(self, task_request: TaskRequest, queue: Queue) -> bool:
        batch = self.batches.get(task_request)
        return batch is None or batch.has_free_slot(queue)

    def _run_of(self, queued: QueuedStage) -> Run | None:
        """Return the stage's run, loading it if necessary.

        Return None if another server has locked the run, a large operation is changing it, or the budget for loading is
        used up.
        """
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

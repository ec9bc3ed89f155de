"""Finds ready stages for the workers that are waiting for tasks.

The queues are an index on the stages table, so they survive a restart and are shared between servers. To save
queries, the dispatcher remembers which queues are empty, and takes the stages that the current transaction made
ready straight from memory. Such a stage can be leased in the same commit that made it ready. `matching.py` chooses
the worker.
"""

from collections.abc import Iterable, Sequence
from math import inf

from perdure._shared.enums import StageStatus
from perdure_server.engine.dispatch.affinity import Affinity
from perdure_server.engine.dispatch.durations import Durations
from perdure_server.engine.dispatch.matching import (
    STAGES_PER_TRANSACTION,
    Matcher,
    as_queued,
)
from perdure_server.engine.dispatch.task_requests import Queue, TaskRequest
from perdure_server.engine.dispatch.waiting_requests import WaitingRequests
from perdure_server.engine.policies.enforcement import PolicyEnforcer
from perdure_server.engine.transaction import Transaction
from perdure_server.store.queries import work_reads
from perdure_server.store.queries.work_reads import QueuedStage

# If more than `_FEW_QUEUES` queues need reading, one query first finds which of them have stages. Then up to
# `_QUEUES_PER_TRANSACTION` of those are read, with one query each.
_FEW_QUEUES, _QUEUES_PER_TRANSACTION = 3, 16
_SPARE_SPECIAL_QUEUES = 200
_MAX_CANDIDATES = 3 * STAGES_PER_TRANSACTION


class Dispatcher:
    def __init__(self, enforcer: PolicyEnforcer) -> None:
        self._enforcer = enforcer
        self._affinity = Affinity()
        self._durations = Durations()
        self._waiting = WaitingRequests()
        self._task_requests = self._waiting.by_queue
        # Once this many queues that are not plain are known, the database is asked which of them have stages.
        self._most_special = 0
        # The applications that have such queues. Any thread may read this.
        self.apps_with_special_routes: frozenset[str] = frozenset()
        # The queues that are known to have no stage in the database, and so need no query.
        self._drained: set[Queue] = set()
        # The queues that have a waiting task request and are not in `_drained`.
        self._backlogged: set[Queue] = set()
        # How many stages the last dispatch skipped because of locks. The next dispatch reads that many extra stages, to
        # get past them.
        self._locked_count = 0

    @property
    def has_work(self) -> bool:
        """Whether there may be a stage for one of the waiting task requests."""
        return (
            bool(self._backlogged)
            or len(self._waiting.special) >= self._most_special
            or not self._enforcer.with_capacity.keys().isdisjoint(self._task_requests.keys())
        )

    def add(self, task_request: TaskRequest) -> None:
        for queue in self._waiting.add(task_request):
            if queue not in self._drained:
                self._backlogged.add(queue)

    def remove(self, task_request: TaskRequest) -> None:
        self._backlogged.difference_update(self._waiting.remove(task_request))

    def invalidate(self) -> None:
        """Forget which queues are empty, so that every queue with a waiting request is read again."""
        self._drained.clear()
        self._backlogged = set(self._task_requests)
        self._most_special = 0

    def dispatch(self, txn: Transaction, from_reports: Sequence[TaskRequest], excluded: list[str]) -> None:
        """Lease stages, and put their tasks in `txn.tasks`.

        Stages go to the waiting long polls, and to `from_reports`. Those are task requests that came with reports of
        results, and they do not wait beyond this transaction.
        """
        for queue, seconds in txn.busy_seconds:
            self._durations.note(queue, seconds)
        if not (from_reports or txn.ctx.changes.stages or self.has_work):
            return

        if len(self._waiting.special) >= self._most_special:
            self._find_special_queues(txn)
        for task_request in from_reports:
            self.add(task_request)
        try:
            candidates, exhausted = self._candidates(txn, excluded)
            matcher = Matcher(
                txn, self._task_requests, from_reports, self._affinity, self._durations, self._enforcer
            )
            left = matcher.match(candidates)
        finally:
            for task_request in from_reports:
                self.remove(task_request)

        self._drained |= exhausted
        self._backlogged -= exhausted
        self.note_backlog(left)
        self._locked_count = matcher.locked_count

        payloads = txn.payloads([key for batch in matcher.batches.values() for key in batch.payload_keys()])
        txn.tasks = {
            task_request: batch.tasks(payloads, txn.timeline)
            for task_request, batch in matcher.batches.items()
        }

    def note_ready(self, txn: Transaction) -> None:
        """Remember the queues in which the transaction leaves stages, and the workflows that it stalled."""
        for stage, run in txn.ctx.changes.stages.items():
            if stage.queued_at is not None and not stage.limiter:
                txn.left_queued.add(Queue(run.app, stage.route))
            elif stage.limiter:
                self._learn(Queue(run.app, stage.route))
            elif stage.workflow is not None and stage.status is StageStatus.STALLED:
                self._affinity.note_stall(run.id, stage.position)
        self.note_backlog(txn.left_queued)

    def note_backlog(self, queues: Iterable[Queue]) -> None:
        """Record that these queues may have stages in the database."""
        for queue in queues:
            self._learn(queue)
            self._drained.discard(queue)
            if queue in self._task_requests:
                self._backlogged.add(queue)

    def _learn(self, queue: Queue) -> None:
        if self._waiting.learn(queue):
            self.apps_with_special_routes |= {queue.app}
            if queue in self._task_requests:
                self._backlogged.add(queue)

    def _find_special_queues(self, txn: Transaction) -> None:
        """Learn the queues that are not plain and have stages, and forget the others."""
        found = [Queue(*each) for each in work_reads.special_routes(txn.connection)]
        forgotten = self._waiting.forget_all_but(found)
        self._drained -= forgotten
        self._backlogged -= forgotten
        self.apps_with_special_routes = frozenset(queue.app for queue in found)
        for queue in found:
            self._learn(queue)
        self._most_special = 2 * len(found) + _SPARE_SPECIAL_QUEUES

    def _candidates(
        self, txn: Transaction, excluded: list[str]
    ) -> tuple[dict[QueuedStage, Queue], set[Queue]]:
        """Return the stages that waiting workers could take, and the queues that have no stages beyond those.

        The stages come from the stored queues, from limiters that have capacity, and from this transaction's own
        changes.
        """
        own = {
            as_queued(run, stage): Queue(run.app, stage.route)
            for stage, run in txn.ctx.changes.stages.items()
            if stage.queued_at is not None and not stage.limiter
        }
        for queue in own.values():
            self._learn(queue)

        candidates: dict[QueuedStage, Queue] = {}
        to_read, exhausted, unread_from = self._choose_queues(txn)
        for queue in to_read:
            limit = self._read_limit(queue)
            stored = work_reads.queued(txn.connection, *queue, "", limit + 1, excluded)
            first = [queued for queued in stored if queued[:2] <= unread_from]
            candidates.update(dict.fromkeys(first, queue))
            if len(first) == len(stored) <= limit:
                exhausted.add(queue)
            if len(candidates) > _MAX_CANDIDATES:
                break

        for queue in sorted(self._enforcer.with_capacity.keys() & self._task_requests.keys()):
            held = self._enforcer.candidates(txn, queue, self._read_limit(queue), excluded)
            candidates.update(dict.fromkeys(held, queue))

        candidates |= {queued: queue for queued, queue in own.items() if queue in self._task_requests}
        return candidates, exhausted

    def _choose_queues(self, txn: Transaction) -> tuple[list[Queue], set[Queue], tuple[float, float]]:
        """Return the queues to read, the queues that are empty, and a cutoff.

        The cutoff is the negated priority and the queueing time of the first stage in any queue that is left unread.
        Stored stages that sort after it must wait, or they would overtake that stage.
        """
        queues = sorted(self._backlogged)
        if len(queues) <= _FEW_QUEUES:
            return queues, set(), (inf, inf)

        heads = work_reads.queue_heads(txn.connection, queues)
        in_order = sorted((queue for queue in queues if queue in heads), key=heads.__getitem__)
        unread_from = (
            heads[in_order[_QUEUES_PER_TRANSACTION]]
            if len(in_order) > _QUEUES_PER_TRANSACTION
            else (inf, inf)
        )
        return (
            in_order[:_QUEUES_PER_TRANSACTION],
            {queue for queue in queues if queue not in heads},
            unread_from,
        )

    def _read_limit(self, queue: Queue) -> int:
        """Return how many stages to read from the queue: as many as its waiting workers can take, within a limit."""
        handler = queue.handler
        free_slots = (
            min(task_request.max_tasks, task_request.handler_set.caps.get(handler, task_request.max_tasks))
            for task_request in self._task_requests[queue]
        )
        return min(sum(free_slots), STAGES_PER_TRANSACTION) + self._locked_count

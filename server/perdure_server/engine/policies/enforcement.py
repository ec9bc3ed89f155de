"""Enforces the concurrency limits, rate limits and circuit breakers of policies as stages are leased.

A stage is leased only if every limiter that applies to it has capacity. Otherwise the stage is *held*: it moves from
its route's queue to a full limiter's own queue, so that dispatch never has to scan past it. When the limiter has
capacity again, its held stages become candidates for dispatch.

A limiter counts a lease in the same transaction that grants the lease. It may learn of the attempt's end later, if
another server has it locked, or never, if this server crashes first. So a limiter can overcount for a while, and an
*audit* regularly corrects it from the stages' rows.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from math import inf
from typing import NamedTuple

from perdure._shared.enums import StageStatus
from perdure_server.core.attempts import concurrency_slots, tokens
from perdure_server.core.graph import fair_queue
from perdure_server.core.model.route import is_plain
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.policies.limiter import HAS_CAPACITY, Limiter, health_of
from perdure_server.core.policies.rules import Policy
from perdure_server.engine.dispatch.task_requests import Queue
from perdure_server.engine.transaction import Transaction
from perdure_server.store import bulk, row_format, tables
from perdure_server.store.queries import policies, run_reads, work_reads
from perdure_server.store.queries.policies import LimiterKey
from perdure_server.store.queries.work_reads import QueuedStage

_DUE_PER_TRANSACTION = 200
_LIMITERS_PER_QUEUE = 20
_SCANNED_PER_TRANSACTION = 2_000
# How soon a limiter with capacity is checked again, if the stages in its queue are blocked by another limiter.
_RECHECK_SECONDS = 2
# How long the row of an idle limiter is kept before it is deleted.
_EMPTY_KEPT_SECONDS = 30


class _AttemptEnd(NamedTuple):
    """The end of one attempt, to be applied to one of the attempt's limiters."""

    limiter: LimiterKey
    policy: Policy
    attempt_name: str
    # Whether a circuit breaker counts the attempt as a success or as a failure. None counts as neither.
    is_healthy: bool | None
    # If the attempt's handler is still running: the handler's name, and the time at which its lease expires.
    stopping: tuple[str, float] | None = None
    # True if the database may have lost the commit that ended the attempt. The end is then not applied, and the
    # limiter's leases are checked against the stages' rows instead.
    may_be_lost: bool = False


@dataclass(slots=True)
class _Uncommitted:
    """What the current transaction has found out about limiters. It is discarded if the transaction fails."""

    # The ends of attempts that could not be applied, because another server has locked their limiters.
    unapplied: list[_AttemptEnd] = field(default_factory=list)
    audited: set[LimiterKey] = field(default_factory=set)
    # Pairs of a limiter and a route, where all of the route's stages in that limiter's queue are known to be
    # blocked by some other limiter.
    blocked: set[tuple[LimiterKey, str]] = field(default_factory=set)
    # The limiters that are left with capacity, each with the routes whose held stages could use it.
    with_capacity: dict[LimiterKey, list[str]] = field(default_factory=dict)


class PolicyEnforcer:
    """Keeps the limiters up to date, and tells dispatch which stages they allow.

    Each transaction calls `begin`, then any of the methods for dispatch, then `finish` and `note_commit`.
    """

    def __init__(self) -> None:
        # For each queue, an ordered set of the limiters that may have both capacity and held stages.
        self.with_capacity: dict[Queue, dict[str, None]] = {}
        self._next_due = -inf
        # Whether a new scan of the stored limiters is needed, to refill `with_capacity`. A scan reads one page in each
        # transaction.
        self._must_rescan = True
        # The last limiter that the current scan has read, or None if no scan is in progress.
        self._scan_after: LimiterKey | None = None
        # The committed ends of attempts that could not yet be applied, because another server had their limiters
        # locked.
        self._unapplied: list[_AttemptEnd] = []
        self._uncommitted = _Uncommitted()

    @property
    def next_due(self) -> float:
        return -inf if self._unapplied or self._must_rescan or self._scan_after else self._next_due

    def invalidate(self) -> None:
        self._next_due, self._must_rescan = -inf, True

    def note_new_timeline(self) -> None:
        self._unapplied = [end._replace(may_be_lost=True) for end in self._unapplied]

    def note_due(self, time: float) -> None:
        self._next_due = min(self._next_due, time)

    def begin(self, txn: Transaction, *, with_due: bool) -> None:
        """Apply the ends of attempts to their limiters.

        With `with_due`, also check the leases of the limiters that are due against the stages' rows.
        """
        self._uncommitted = _Uncommitted()
        if with_due and (self._must_rescan or self._scan_after):
            self._scan_for_capacity(txn)
        self._count_local_steps(txn)
        ctx, ends = txn.ctx, [*self._unapplied, *_attempt_ends(txn)]
        due = self._due_limiters(txn) if with_due and ctx.now >= self._next_due else []
        if not ends and not due:
            return

        txn.limiters.take({*due, *(end.limiter for end in ends)})
        for end in ends:
            if (limiter := txn.limiters.taken.get(end.limiter)) is None:
                self._uncommitted.unapplied.append(end)
            elif end.may_be_lost:
                due.append(end.limiter)
            else:
                limiter.leave(end.policy, end.attempt_name, end.is_healthy, ctx.now)
                if end.stopping:
                    limiter.retain_slot(end.attempt_name, *end.stopping)

        self._uncommitted.audited = txn.limiters.taken.keys() & due
        _audit(txn, [txn.limiters.taken[key] for key in self._uncommitted.audited])
        for limiter in txn.limiters.taken.values():
            if limiter.held_routes and limiter.capacity(
                ctx.policies.of_limiter(limiter.app, limiter.name), ctx.now
            ):
                self.note_capacity(limiter.app, limiter.name, limiter.held_routes)

    def note_capacity(self, app: str, limiter: str, routes: Iterable[str]) -> None:
        for route in routes:
            self.with_capacity.setdefault(Queue(app, route), {})[limiter] = None

    def candidates(
        self, txn: Transaction, queue: Queue, limit: int, excluded: list[str]
    ) -> Iterator[QueuedStage]:
        """Yield the first held stages of some of the queue's limiters that have capacity.

        Limiters are served round-robin.
        """
        with_capacity, ctx = self.with_capacity[queue], txn.ctx
        names = list(islice(with_capacity, _LIMITERS_PER_QUEUE))
        txn.limiters.take((queue.app, name) for name in names)

        for name in names:
            with_capacity[name] = with_capacity.pop(name)
            limiter = txn.limiters.taken.get((queue.app, name))
            if limiter and (capacity := limiter.capacity(ctx.policies.of_limiter(queue.app, name), ctx.now)):
                found = work_reads.queued(txn.connection, *queue, name, int(min(capacity, limit)), excluded)
                if not found and not excluded and queue.route in limiter.held_routes:
                    limiter.held_routes.remove(queue.route)
                yield from found

    def limiters_for(self, txn: Transaction, candidates: Iterable[QueuedStage]) -> set[LimiterKey]:
        """Return the limiters that apply to these stages. Stages whose runs are not loaded are ignored."""
        keys = set()
        for queued in candidates:
            if (run := txn.runs.get(queued.run_id)) and (stage := run.stages.get(queued.position)):
                keys.update([(run.app, name) for name in txn.ctx.policies.effective(run, stage).limiters])
        return keys

    def admits(self, txn: Transaction, run: Run, stage: Stage, stage_limiters: Mapping[str, Policy]) -> bool:
        """Return whether all of the stage's limiters have capacity.

        If not, the stage is moved to a full limiter's queue. It stays where it is in three cases: it is already in a
        full limiter's queue, another server has locked one of its limiters, or this transaction has found that another
        limiter blocks all of its route's stages in its present queue.
        """
        taken, ctx = txn.limiters.taken, txn.ctx
        if stage.limiter and ((run.app, stage.limiter), stage.route) in self._uncommitted.blocked:
            return False
        if txn.limiters.locked and any((run.app, name) in txn.limiters.locked for name in stage_limiters):
            return False

        full = [
            name
            for name, policy in stage_limiters.items()
            if not taken[run.app, name].capacity(policy, ctx.now)
        ]
        if not full or stage.limiter in full:
            return not full

        # The full limiter may also block all of this route's other stages at the present limiter. If so, note that,
        # so that only this stage moves. The others stay at the narrower limiter, and do not all move back and forth
        # between the two.
        present = stage_limiters.get(stage.limiter)
        if present is not None and stage_limiters[full[0]].covers(present):
            self._uncommitted.blocked.add(((run.app, stage.limiter), stage.route))
        fair_queue.move_to_limiter(run, stage, full[0], ctx)
        return False

    def note_lease(
        self, txn: Transaction, run: Run, stage: Stage, stage_limiters: Mapping[str, Policy]
    ) -> None:
        """Count the stage's new lease in each of its limiters."""
        attempt_name = tokens.attempt_name(run.id, stage.position, stage.attempt_count)
        for name, policy in stage_limiters.items():
            txn.limiters.taken[run.app, name].enter(policy, attempt_name, txn.ctx.now)

    def finish(self, txn: Transaction) -> None:
        """Record the newly held stages in their limiters, and set when each limiter is next due.

        Call this before the transaction writes its changes.
        """
        if not txn.limiters.taken:
            return

        for stage, run in txn.ctx.changes.stages.items():
            limiter = txn.limiters.taken.get((run.app, stage.limiter)) if stage.limiter else None
            if limiter is not None and stage.route not in limiter.held_routes:
                limiter.held_routes.append(stage.route)
                if not is_plain(stage.route):
                    _drop_empty_routes(txn, limiter)

        now = txn.ctx.now
        for key, limiter in txn.limiters.taken.items():
            due_at = limiter.next_check_at(txn.ctx.policies.of_limiter(*key), now)
            if due_at == HAS_CAPACITY:
                self._uncommitted.with_capacity[key] = [
                    each for each in limiter.held_routes if (key, each) not in self._uncommitted.blocked
                ]
                if self._uncommitted.with_capacity[key] != limiter.held_routes:
                    due_at = now + _RECHECK_SECONDS
            if due_at is None and key in self._uncommitted.audited:
                txn.limiters.to_delete.add(key)
            limiter.due_at = now + _EMPTY_KEPT_SECONDS if due_at is None else due_at

    def note_commit(self, txn: Transaction) -> None:
        """Keep what the transaction found out, now that it has committed."""
        self._unapplied = self._uncommitted.unapplied
        if not txn.limiters.taken:
            return

        for queue, with_capacity in list(self.with_capacity.items()):
            for app, name in txn.limiters.taken:
                if app == queue.app:
                    with_capacity.pop(name, None)
            if not with_capacity:
                del self.with_capacity[queue]

        for key, routes in self._uncommitted.with_capacity.items():
            self.note_capacity(*key, routes)
        for key, limiter in txn.limiters.taken.items():
            if limiter.due_at != HAS_CAPACITY and key not in txn.limiters.to_delete:
                self.note_due(limiter.due_at)

    def _count_local_steps(self, txn: Transaction) -> None:
        """Count the running local steps in their limiters. They have any only if a policy was set after they began."""
        for run, stage in txn.ctx.changes.begun_locally if txn.ctx.policies else ():
            if stage.status is StageStatus.RUNNING:
                stage_limiters = txn.ctx.policies.effective(run, stage).limiters
                txn.limiters.take_all([(run.app, name) for name in stage_limiters])
                self.note_lease(txn, run, stage, stage_limiters)

    def _scan_for_capacity(self, txn: Transaction) -> None:
        """Read the next page of the stored limiters that have both capacity and held stages."""
        if self._scan_after is None:
            self._must_rescan = False
        found = policies.limiters_with_capacity(
            txn.connection, self._scan_after or ("", ""), _SCANNED_PER_TRANSACTION
        )
        for limiter in found:
            self.note_capacity(limiter.app, limiter.name, limiter.held_routes)
        self._scan_after = (found[-1].app, found[-1].name) if len(found) == _SCANNED_PER_TRANSACTION else None

    def _due_limiters(self, txn: Transaction) -> list[LimiterKey]:
        """Try to lock the limiters that are due, and return their keys."""
        earliest = policies.earliest_limiters(txn.connection, _DUE_PER_TRANSACTION + 1)
        due = [(app, name) for due_at, app, name in earliest[:_DUE_PER_TRANSACTION] if due_at <= txn.ctx.now]
        txn.limiters.take(due)

        later = [due_at for due_at, app, name in earliest if (app, name) not in txn.limiters.taken]
        self._next_due = min(later, default=txn.ctx.now if len(earliest) > _DUE_PER_TRANSACTION else inf)
        return due


def _attempt_ends(txn: Transaction) -> Iterator[_AttemptEnd]:
    """Yield an entry for each limiter of each attempt that ended, or whose handler stopped, in this transaction."""
    ctx = txn.ctx
    if not ctx.policies:
        return

    for run, stage, attempt in ctx.changes.ended:
        if stage_limiters := ctx.policies.effective(run, stage).limiters:
            attempt_name = tokens.attempt_name(run.id, stage.position, attempt.number)
            is_healthy, until = health_of(attempt), concurrency_slots.expires_at(run, attempt_name, ctx)
            for name, policy in stage_limiters.items():
                still_stopping = (stage.handler, until) if until and policy.concurrency is not None else None
                yield _AttemptEnd((run.app, name), policy, attempt_name, is_healthy, still_stopping)

    for app, attempt_name, names in ctx.changes.stopped:
        for name in names:
            if limiter_policy := ctx.policies.of_limiter(app, name):
                yield _AttemptEnd((app, name), limiter_policy, attempt_name, None)


def _audit(txn: Transaction, due: Collection[Limiter]) -> None:
    """Remove from these limiters every lease whose attempt has ended, unless its handler has yet to stop."""
    stage_keys = {tokens.stage_key_of(attempt_name) for limiter in due for attempt_name in limiter.leases}
    stored = {
        (row[0], row[1]): row_format.to_stage(row)
        for row in bulk.select_undamaged(txn.connection, tables.stages, sorted(stage_keys))
    }
    live = {
        tokens.attempt_name(*stage_key, stage.attempt_count)
        for stage_key, stage in stored.items()
        if stage.status is StageStatus.RUNNING
    }
    # The stored rows still show as running the attempts that this transaction has ended.
    live -= {
        tokens.attempt_name(run.id, stage.position, attempt.number)
        for run, stage, attempt in txn.ctx.changes.ended
    }
    # They also show those that a large operation has ended, until its pieces have been applied.
    live -= {attempt_name for limiter in due for attempt_name in limiter.stopping}

    ended = {
        each: tokens.stage_key_of(each) for limiter in due for each in limiter.leases if each not in live
    }
    runs = {run.id: run for run in run_reads.runs(txn.connection, {run_id for run_id, _ in ended.values()})}
    runs |= txn.runs
    for limiter in due:
        leases, limiter.leases, limiter.stopping = limiter.leases, {}, {}
        limiter.audited_at = txn.ctx.now
        for each, is_probe in leases.items():
            run = runs.get(ended[each][0]) if each in ended else None
            if run is not None and (until := concurrency_slots.expires_at(run, each, txn.ctx)):
                limiter.retain_slot(each, stored[ended[each]].handler if ended[each] in stored else "", until)
            elif each in live:
                limiter.leases[each] = is_probe


def _drop_empty_routes(txn: Transaction, limiter: Limiter) -> None:
    """Drop the routes that are not plain and hold no stage. No worker may ever ask for such a route again."""
    changed = {stage.route for stage in txn.ctx.changes.stages if stage.limiter == limiter.name}
    limiter.held_routes = [
        route
        for route in limiter.held_routes
        if is_plain(route)
        or route in changed
        or work_reads.queued(txn.connection, limiter.app, route, limiter.name, 1, [])
    ]

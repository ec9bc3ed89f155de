"""One transaction of the commit loop, as the commands in it see it.

The core changes runs in memory and records each change in `ctx.changes`. Those changes reach the database only at
the end, in a few bulk statements. `Transaction` hides that delay: its lookups return this transaction's unwritten
changes as well as stored rows. It also keeps the budget that bounds how long one transaction takes.
"""

from collections import Counter
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from math import inf
from typing import TypeVar

from sqlalchemy import Connection

from perdure._shared.errors import DataLoss, NotFound
from perdure._shared.truncation import quoted
from perdure.v1.worker_service_pb2 import Task
from perdure_server.core import hints
from perdure_server.core.changes import AttemptKey, Changes, EndedAttempt
from perdure_server.core.coordination.early_turns import EarlyTurn
from perdure_server.core.coordination.store import EarlierStart, NotYet
from perdure_server.core.decision import DecisionContext
from perdure_server.core.model.admission import QueueKey
from perdure_server.core.model.entity import Entity, EntityKey
from perdure_server.core.model.route import Abilities
from perdure_server.core.model.run import Run
from perdure_server.core.payloads import PayloadKey
from perdure_server.core.schedules.ticking import Schedule
from perdure_server.engine.bounds import Bounds
from perdure_server.engine.coordination.queue_set import QueueSet
from perdure_server.engine.dispatch.task_requests import Queue, TaskRequest
from perdure_server.engine.parts import Outcome, Part
from perdure_server.engine.policies.limiter_set import LimiterSet
from perdure_server.engine.run_cache import RunCache
from perdure_server.engine.run_loader import RunLoader
from perdure_server.masking.masker import secrets_in
from perdure_server.store import bulk, tables
from perdure_server.store.queries import (
    blob_references,
    blobs,
    live_workers,
    masks,
    payload_reads,
    purging,
    receipt_reads,
    run_reads,
    schedules,
    writes,
)
from perdure_server.store.queries.live_workers import LocalWorkers
from perdure_server.store.queries.receipt_reads import Receipt
from perdure_server.store.queries.schedules import ScheduleKey
from perdure_server.store.row_format import Row as StoredRow

Key = TypeVar("Key")
Row = TypeVar("Row")


class Transaction:
    """The runs, schedules and limiters that one database transaction has loaded, and what it has decided."""

    def __init__(
        self,
        connection: Connection,
        cache: RunCache,
        ctx: DecisionContext,
        timeline: str,
        bounds: Bounds,
        reserved: Container[Hashable],
        *,
        shared: bool,
    ) -> None:
        self.connection = connection
        self.ctx = ctx
        self.cache = cache
        self.bounds = bounds
        # True if other servers may write to the same database.
        self.shared = shared
        # A name that changes whenever the database may have lost commits. It is sent with each turn, so that workers
        # drop their cached workflow instances when it changes.
        self.timeline = timeline
        self.loader = RunLoader(connection, cache, ctx, bounds, reserved, shared=shared)
        # The loaded runs, by id. An open run has its stages and context. An ended run has neither.
        self.runs = self.loader.runs
        # The ids of the runs that were requested but are not available to this transaction.
        self.locked = self.loader.locked
        self.schedules: dict[ScheduleKey, Schedule] = {}
        # For each schedule, the open runs that a tick found in the database. A large operation checks before its
        # commit that no other run has been opened.
        self.open_runs_seen: dict[ScheduleKey, set[str]] = {}
        # The receipts that this transaction will insert.
        self.receipts: list[Receipt] = []

        # The blobs that this transaction's requests refer to. A large operation checks them again before its commit.
        self.required_blobs: list[tuple[str, Collection[str]]] = []

        # The parts that this transaction has decided.
        self.decided: list[Part] = []
        # The parts that become large operations after the commit, each with its expected cost.
        self.large_parts: dict[Part, int] = {}
        # The part whose `decide` was called last. If `CostLimitExceeded` is raised, this part caused it.
        self.deciding: Part | None = None
        # The tasks that the dispatcher has leased in this transaction, for each task request.
        self.tasks: dict[TaskRequest, list[Task]] = {}
        # How long the code of each reported attempt ran, if its worker said.
        self.busy_seconds: list[tuple[Queue, float]] = []
        # The small payloads that commands asked for in `Command.payload_keys`.
        self.answer_payloads: dict[PayloadKey, str] = {}
        # The queues that have stages which this transaction changed and did not lease. Other servers are notified of
        # them.
        self.left_queued: set[Queue] = set()
        # Gives an application's live workers on this server.
        self.local_workers: Callable[[str], LocalWorkers] = live_workers.none
        self._workers: dict[str, list[Abilities]] = {}
        self.limiters = LimiterSet(connection, shared=shared)
        self.has_changed_policies = False
        # A command has asked for a cleanup by writing to the database directly.
        self.has_marked_cleanups = False
        self.queues = QueueSet(connection, reserved, shared=shared)
        # A run's follow-up was finished, for which a blocked command may have been waiting.
        self.has_followed_up = False
        # The early results of entities' waiting calls, by run, and how many calls of each key have ended at once.
        self.early_turns: dict[str, EarlyTurn] = {}
        self.quick_calls: Counter[QueueKey] = Counter()
        # What `coordination/store.py` has read or added: entities' rows, the starts with each application and
        # idempotency key, the rows of new starts that used an existing run, and the numbers of new signals with ids.
        self.entities: dict[EntityKey, Entity | None] = {}
        self.earlier_starts: dict[tuple[str, str], EarlierStart | None] = {}
        self.joined_starts: list[StoredRow] = []
        self.new_signal_ids: dict[tuple[str, str, str], int] = {}
        # The attempts that a heartbeat on this server is watching, and that another server may have ended.
        self.ended_elsewhere: set[AttemptKey] = set()

        # The ids of the runs, and the keys of the schedules, that this server's large operations will change. This
        # transaction must leave them alone.
        self.reserved = reserved
        self._budget = bounds.transaction
        # True if the changes are those of a large operation, which has written them already.
        self._is_written = False
        # The schedules of `large_parts`, which no later part of this transaction may change.
        self._operation_schedules: set[ScheduleKey] = set()
        self._peeked: dict[str, Run] = {}
        self._receipts: dict[tuple[str, str], Receipt] = {}

    def workers(self, app: str) -> list[Abilities]:
        """Return the abilities of the application's live workers on all servers."""
        if app not in self._workers:
            found = live_workers.of_all_servers(self.connection, app, self.local_workers(app), self.ctx.now)
            self._workers[app] = [each.abilities for each in found]
        return self._workers[app]

    def reset_budget(self) -> None:
        """Start a fresh budget for the next kind of work, so that commands cannot starve timers or dispatch."""
        self._budget = self.loader.budget = self.bounds.transaction

    def spend(self, cost: int) -> None:
        """Charge the budget for work that `ctx.changes` does not count, such as a read."""
        self._budget -= cost

    def decide(self, part: Part) -> Outcome:
        """Decide the part if the budget and the locks allow it. The caller has tried to load its runs and schedule."""
        try:
            return self._decide(part)
        except NotYet:
            return Outcome.BLOCKED

    def _decide(self, part: Part) -> Outcome:
        if part.is_large_operation:
            return Outcome.BLOCKED
        if self._budget <= 0:
            return Outcome.POSTPONED

        if self.locked and not self.locked.isdisjoint(part.run_ids):
            if not self.loader.postponed.isdisjoint(part.run_ids):
                return Outcome.POSTPONED
            if not part.can_be_skipped():
                return Outcome.BLOCKED
        elif (key := part.schedule_key) and (key in self.reserved or key in self._operation_schedules):
            return Outcome.BLOCKED
        elif (cost := part.cost(self)) > self.bounds.part:
            self.large_parts[part] = cost
            self.locked.update(part.run_ids)
            self._operation_schedules.update([key] if key else [])
            self.queues.locked.update([part.queue_key] if part.queue_key else [])
            return Outcome.BLOCKED
        else:
            self._decide_within_bounds(part, cost)

        self.decided.append(part)
        return Outcome.DECIDED

    def _decide_within_bounds(self, part: Part, expected_cost: int) -> None:
        """Call the part's `decide`, and charge the budget. Raises `CostLimitExceeded` if the part costs too much."""
        ctx = self.ctx
        before = ctx.changes.cost
        self.deciding, ctx.max_cost = part, before + self.bounds.overrun
        try:
            part.decide(self)
        finally:
            ctx.max_cost = inf
            self._budget -= max(expected_cost, ctx.changes.cost - before)

    def load_records(self, parts: Collection[Part]) -> None:
        """Read the stored receipts, and the starts with the same idempotency keys, to find which parts are repeats."""
        request_ids = {(part.app, part.request_id) for part in parts if part.request_id}
        keys = {(part.app, part.idempotency_key) for part in parts if part.idempotency_key}
        self._receipts |= receipt_reads.receipts(self.connection, request_ids)
        self.read_earlier_starts(keys)

    def read_earlier_starts(self, keys: Iterable[tuple[str, str]]) -> None:
        if wanted := [key for key in keys if key not in self.earlier_starts]:
            self.earlier_starts |= dict.fromkeys(wanted) | run_reads.earlier_starts(self.connection, wanted)

    def peek(self, run_ids: Iterable[str]) -> None:
        """Read the last committed state of these runs, without their stages and without locks, for `find_read_only`."""
        wanted = {run_id for run_id in run_ids if run_id not in self.runs}
        if not self.shared:
            self._peeked |= {run_id: run for run_id in wanted if (run := self.cache.peek(run_id))}
        if wanted := wanted - self._peeked.keys():
            self._peeked |= {run.id: run for run in run_reads.runs(self.connection, wanted)}

    def find_read_only(self, app: str, run_id: str) -> Run | None:
        """Return a run that was loaded or peeked at, or None. The caller must not change the run."""
        run = None if run_id in self.runs else self._peeked.get(run_id)
        return run if run is not None and run.app == app and not run.damage else self.find(app, run_id)

    def load_schedules(self, keys: Collection[ScheduleKey]) -> None:
        for schedule in schedules.load(self.connection, list(keys), self.loader.lock):
            self.schedules[schedule.app, schedule.name] = schedule

    def with_stages(self, run: Run) -> Run:
        """Return the run with its stages and context, reading them first if the run had ended."""
        if not run.stages:
            self.ctx.spend(run.size)
            run_reads.fill(self.connection, [run])
        return run

    def find(self, app: str, run_id: str) -> Run | None:
        """Return a loaded run, or None if it is missing, belongs to another application, or has just been deleted."""
        run = self.runs.get(run_id)
        return run if run and run.app == app and run_id not in self.ctx.changes.deleted_runs else None

    def get(self, app: str, run_id: str) -> Run:
        run = self.find(app, run_id)
        if run is None:
            if (peeked := self._peeked.get(run_id)) and peeked.app == app and peeked.damage:
                raise DataLoss(peeked.damage)
            raise NotFound(f"there is no run {quoted(run_id)}")
        return run

    def receipt(self, app: str, request_id: str) -> Receipt | None:
        return self._receipts.get((app, request_id))

    def keep_receipt(self, receipt: Receipt) -> None:
        self._receipts[receipt.app, receipt.request_id] = receipt
        self.receipts.append(receipt)

    def delete_if_damaged(self, app: str, run_id: str) -> bool:
        """Delete an ended run that could not be loaded because its row is damaged. Return whether it was such a run."""
        is_deleted = run_id in self.loader.damaged and purging.damaged_run(
            self.connection, app, run_id, self.ctx.now
        )
        if is_deleted:
            del self.loader.damaged[run_id]
            self.loader.locked.discard(run_id)
            self.has_marked_cleanups = True
        return is_deleted

    def require_blobs(self, app: str, digests: Collection[str]) -> None:
        """Raise `NotFound` unless these blobs are stored, and keep them from being deleted before the commit."""
        if digests:
            self.required_blobs.append((app, digests))
            blobs.require(self.connection, app, digests, self.loader.lock and "FOR SHARE")

    def payloads(self, keys: Collection[PayloadKey]) -> dict[PayloadKey, str]:
        self._make_copies()
        return self._fresh_or_stored(keys, self.ctx.changes.payloads, payload_reads.payloads)

    def small_payloads(self, keys: Collection[PayloadKey]) -> dict[PayloadKey, str]:
        """Return only the payloads that are small enough to be sent to thousands of callers at once."""
        self._make_copies()
        found = self._fresh_or_stored(keys, self.ctx.changes.payloads, payload_reads.small_payloads)
        return {
            key: text
            for key, text in found.items()
            if hints.size_with(text) <= payload_reads.SMALL_PAYLOAD_BYTES
        }

    def attempts(self, keys: Collection[AttemptKey]) -> dict[AttemptKey, EndedAttempt]:
        return self._fresh_or_stored(keys, self.ctx.changes.attempts, run_reads.attempts)

    def write_now(self, *to_write: bulk.Write) -> None:
        """Write immediately, not at the end. Schedules need this, because later parts read them from the database."""
        bulk.write(self.connection, *to_write)

    def adopt_changes(self, decided_in: "Transaction") -> None:
        """Take over the changes of a finished large operation, which are already written.

        The cache, the waiters and the observers then learn of those changes as they would after an ordinary
        transaction.
        """
        own = self.ctx.changes
        self.ctx.changes = replace(
            decided_in.ctx.changes,
            copies={},
            payloads={},
            follow_ups={},
            ended=own.ended,
            stopped=own.stopped,
        )
        # The operation may have read runs that it was not known to need, whose older copies are still in the cache.
        for run_id in decided_in.runs:
            self.cache.take(run_id)
        self.runs |= decided_in.runs
        self.schedules |= decided_in.schedules
        self._is_written = True

    def write(self) -> None:
        """Write everything that was decided. This is called once, shortly before the commit."""
        queues = self.queues.writes(self.ctx) if self.queues.taken else ()
        if self._is_written:
            bulk.write(self.connection, *self.limiters.writes(), *queues)
            return

        self._make_copies()
        changes = self.finalize()
        # If another server has just answered the same request, this insert fails, and the retry finds that server's
        # receipt.
        own = [
            *self.request_records(),
            *queues,
            *(self.limiters.writes() if self.limiters.taken else ()),
        ]
        bulk.write(self.connection, *own, *writes.of_runs(changes.runs.values()), *self.contents())
        bulk.write(self.connection, *writes.removals(changes, self.ctx.now))

    def request_records(self) -> tuple[bulk.Write, ...]:
        """Return the writes by which a repeat of this transaction's requests will be recognised."""
        return bulk.insert(tables.receipts, self.receipts), bulk.upsert(
            tables.joined_starts, self.joined_starts
        )

    def finalize(self) -> Changes:
        """Give the changed runs their new versions and sizes, and return the changes.

        Nothing may be decided afterwards.
        """
        self.runs |= self.ctx.changes.runs
        writes.finalize(self.ctx.changes)
        return self.ctx.changes

    def contents(self) -> Iterator[bulk.Write]:
        """Return the writes for everything inside the runs, such as stages, payloads and logs.

        The iterator is lazy, but any reading is done by this call, so the iterator may outlive the connection.
        """
        changes = self.ctx.changes
        references = [blob_references.of_changes(self.connection, changes)]
        if not changes.masks and not changes.inherited_masks:
            return chain(references, writes.of_contents(changes))
        return chain(
            references,
            masks.writes(self.connection, changes, self._find_secrets),
            writes.of_contents(changes),
        )

    def _find_secrets(self, secrets_json: list[str], given: tuple[str | PayloadKey, ...]) -> Container[str]:
        payloads = self.payloads([each for each in given if not isinstance(each, str)])
        return secrets_in(
            secrets_json, [*(each for each in given if isinstance(each, str)), *payloads.values()]
        )

    def _fresh_or_stored(
        self,
        keys: Collection[Key],
        fresh: dict[Key, Row],
        read: Callable[[Connection, set[Key]], dict[Key, Row]],
    ) -> dict[Key, Row]:
        """Look up each key among this transaction's unwritten rows first, and then in the database."""
        found = {key: fresh[key] for key in keys if key in fresh}
        if len(found) < len(keys):
            found |= read(self.connection, set(keys) - found.keys())
        return found

    def _make_copies(self) -> None:
        """Read the stored payloads that the core asked to copy, and add the copies to the changes."""
        changes = self.ctx.changes
        if changes.copies:
            copies, changes.copies = changes.copies, {}
            changes.payloads |= payload_reads.copies(self.connection, copies)

"""Group commit: one synchronous step decides all that has arrived, writes it, and only then answers."""

import logging
from collections.abc import Callable, Sequence
from math import inf
from random import Random
from typing import Any

from sqlalchemy import Connection

from perdure._shared.errors import PerdureError, Unavailable
from perdure_server.core.costs import Overrun
from perdure_server.core.decision import DecisionContext
from perdure_server.core.ids import Ids
from perdure_server.engine import batch_retry
from perdure_server.engine.background import BackgroundWork
from perdure_server.engine.batch import Answers, Batch
from perdure_server.engine.bounds import Bounds
from perdure_server.engine.cluster import notifications
from perdure_server.engine.cluster.notifications import ReceiveNotifications
from perdure_server.engine.cluster.rechecks import PendingRechecks
from perdure_server.engine.command_queue import CommandQueue
from perdure_server.engine.commands.base import Command, Withdraw
from perdure_server.engine.commands.worker_commands import Lease
from perdure_server.engine.database_health import DatabaseHealth
from perdure_server.engine.excluded_runs import ExcludedRuns
from perdure_server.engine.lock_retry import LockRetries
from perdure_server.engine.operations.operation import Load
from perdure_server.engine.operations.operation_queue import OperationQueue
from perdure_server.engine.parts import Part
from perdure_server.engine.policies.policy_cache import PolicyCache
from perdure_server.engine.run_cache import RunCache
from perdure_server.engine.sweep_timer import SweepTimer
from perdure_server.engine.transaction import Transaction
from perdure_server.engine.waiters import Waiters
from perdure_server.store.database import Database
from perdure_server.store.errors import Contended
from perdure_server.store.queries import live_workers

log = logging.getLogger("perdure.server")

_OUTAGE_PAUSE = 0.5
_LOCKED_PAUSE = 0.02


class Engine:
    """It has no thread and no clock of its own: its driver calls `run_once`, again by `wake_at` at the latest.

    A command may be answered in a later step than the one that it was given to.
    """

    def __init__(self, database: Database, lease_seconds: float, random: Random) -> None:
        self.lease_seconds = lease_seconds
        self.bounds = Bounds()
        # How long to leave work that another server has locked.
        self.locked_pause = _LOCKED_PAUSE
        # Each is shown every step that is committed.
        self.observers: list[Callable[[Transaction], None]] = []
        self.operations = OperationQueue(database, random)
        self._database = database
        self._random = random
        self._ids = Ids(random)

        self._queue = CommandQueue()
        self._cache = RunCache()
        self._waiters = Waiters()
        self._background = BackgroundWork()
        self._lock_retries = LockRetries()
        self._rechecks = PendingRechecks()
        self._policy_cache = PolicyCache(shared=database.shared)
        # The commands whose wait is to end as soon as it has begun, as an ordered set.
        self._withdrawn: dict[Command[Any], None] = {}

        self._health = DatabaseHealth(database, random)
        self._sweep = SweepTimer(database)
        self._excluded = ExcludedRuns(random, self._sweep)
        # No background work is done before this time, so that the loop does not spin on work that it can't do yet.
        self._paused_until = -inf
        # The time of the previous call of `run_once`, by which a clock that went back is noticed.
        self._last_now = -inf

    @property
    def wake_at(self) -> float:
        return min(self._due_at, self.operations.next_due)

    @property
    def _due_at(self) -> float:
        """When the next step of the loop's own is due."""
        if self._queue:
            return -inf
        due = -inf
        if not self._rechecks:
            due = min(self._background.next_due, self._sweep.next_due, self._lock_retries.next_due)
        return max(due, self._paused_until)

    @property
    def has_queued_commands(self) -> bool:
        return bool(self._queue)

    @property
    def in_outage(self) -> bool:
        return self._health.in_outage

    @property
    def is_awaited(self) -> bool:
        """Whether a caller is waiting for a run."""
        return any(self._waiters.run_waiters())

    def note_downtime(self) -> None:
        """The server could not answer for a while, so workers get a lease period to be heard again."""
        self._health.note_downtime()

    def run_once(self, commands: Sequence[Command[Any]], now: float) -> Answers:
        if now < self._last_now:
            # The clock went back, which must not stretch a pause.
            self._paused_until = -inf
            self._sweep.request()
            self._policy_cache.invalidate()
        self._last_now = now

        for command in commands:
            self._receive(command)
        answers = self._commit_next_batch(now) if now >= self._due_at else {}
        if self.operations:
            self._advance_operation(answers, now)
        self._end_waits(answers)
        return answers

    def _receive(self, command: Command[Any]) -> None:
        if isinstance(command, Withdraw):
            self._withdrawn[command.command] = None
            return

        if isinstance(command, Lease):
            self._waiters.add(command)
            self._background.dispatcher.add(command.task_request)
        elif isinstance(command, ReceiveNotifications):
            remote = notifications.read(command.items, self._waiters, self._rechecks)
            self._background.note_remote_changes(remote)
            if remote.needs_sweep:
                self._sweep.request()
        else:
            self._queue.put(command)
        if not self._health.in_outage:
            self._paused_until = -inf

    def _end_waits(self, answers: Answers) -> None:
        withdrawn, self._withdrawn = self._withdrawn, {}
        for command in withdrawn:
            if self._stop_waiting(command):
                answers[command] = command.give_up()
            elif self._lock_retries.remove(command):
                self.operations.abandon(command.parts())
                answers[command] = Unavailable(
                    "the run is busy, with another server or with a large operation"
                )
            elif command in self._queue:
                self._withdrawn[command] = None

    def _commit_next_batch(self, now: float) -> Answers:
        self._sweep_if_due(now)
        together, alone = self._lock_retries.take_due(now)
        self._queue.put_back(together)

        answers: Answers = {}
        wanted = []
        for command in self._queue.take_batch():
            if command.is_still_wanted():
                wanted.append(command)
            else:
                self.operations.abandon(command.parts())
                answers[command] = Unavailable("the server dropped a call whose caller had gone")
        return answers | batch_retry.commit(self._try_commit, wanted, alone, self._lock_retries, now)

    def _advance_operation(self, answers: Answers, now: float) -> None:
        def transact(transaction: Command[Any]) -> Any:
            answers.update(batch_retry.commit_alone(self._try_commit, transaction, now, wait_for_locks=True))
            return answers.pop(transaction)

        if (ended := self.operations.advance(transact, now)) is not None:
            self._cache.reserve(0)
            self._lock_retries.retry_now(now)
            # The queries for timers and for queued stages have been stepping over its runs.
            self._sweep.request()
            if not self._health.in_outage:
                self._paused_until = -inf
            if type(ended.refusal) is PerdureError:
                self._quarantine(set(ended.run_ids), now)

    def _try_commit(
        self, commands: list[Command[Any]], now: float, *, with_background: bool, wait_for_locks: bool
    ) -> Answers:
        """One transaction. With `background`, it also fires timers and grants leases."""
        txn, batch = None, Batch(commands)
        try:
            with self._database.writing(wait_for_locks=wait_for_locks) as connection:
                txn = self._begin(connection, now)
                batch.lock(txn, self._lock_retries.was_locked if wait_for_locks else lambda _: True)
                self._decide(txn, batch, with_background)
        except Unavailable as error:
            # Once a second try has failed too, the callers that are waiting had better go to another server.
            commands = [*commands, *self._waiters] if self._health.in_outage else commands
            self._roll_back(commands)
            self._note_outage(error, now)
            self.operations.abandon([part for command in commands for part in command.parts()])
            return dict.fromkeys(commands, error)
        except Overrun:
            assert txn is not None
            self._roll_back(commands)
            self._convert_to_operation(txn)
            return self._commit_before(txn.deciding, commands, now, wait_for_locks=wait_for_locks)
        except Exception as error:
            self._roll_back(commands)
            self._paused_until = now + _LOCKED_PAUSE
            if not commands and not isinstance(error, Contended):
                run_ids = txn.loader.wanted if txn else set()
                log.exception(
                    "timers or dispatch failed on one of these runs: %s", ", ".join(sorted(run_ids)[:20])
                )
                self._quarantine(run_ids, now)
            raise

        self._health.note_commit(txn.ctx.awake_since)
        # With nothing changed, work that still seems due is locked by another server.
        has_changed = txn.ctx.changes.runs or txn.decided or txn.loader.postponed
        self._paused_until = -inf if has_changed else now + self.locked_pause

        self._note_commit(txn, batch, with_background)
        return batch.answers

    def _commit_before(
        self, overran: Part | None, commands: list[Command[Any]], now: float, *, wait_for_locks: bool
    ) -> Answers:
        """Commit what came before the part that overran, or a series of such parts would hold everyone up.

        The rest are removed from `commands`, so that they are not tried again if this fails.
        """
        count = next((index for index, each in enumerate(commands) if overran in each.parts()), len(commands))
        commands[:], later = commands[:count], commands[count:]
        self._queue.put_back(later)
        self._queue.note_served(later[:1])
        return (
            self._try_commit(commands, now, with_background=False, wait_for_locks=wait_for_locks)
            if commands
            else {}
        )

    def _begin(self, connection: Connection, now: float) -> Transaction:
        if self._health.may_have_gone_back:
            self._start_new_timeline()
        if self._health.in_outage:
            # A full disk, for one, fails no read.
            live_workers.probe(connection, now)

        awake_since = self._health.awake_since(now)
        policies = self._policy_cache.get(connection, now)
        ctx = DecisionContext(now, self._random, self._ids, self.lease_seconds, awake_since, policies)
        timeline, shared = self._health.timeline, self._database.shared
        return Transaction(
            connection, self._cache, ctx, timeline, self.bounds, self.operations, shared=shared
        )

    def _decide(self, txn: Transaction, batch: Batch, with_background: bool) -> None:
        rechecked = self._rechecks.recheck(txn, self._waiters) if with_background and self._rechecks else []
        txn.peek(each.watched_run for each in (*batch.commands, *rechecked) if each.watched_run)

        batch.decide(txn)
        for command in batch.finished:
            self._waiters.add(command)

        if with_background:
            self.operations.look_for_unfinished(txn)
            excluded = [*self._excluded.run_ids(), *self.operations.run_ids()]
            self._background.run(
                txn, [each.task_request for each in batch.finished if each.task_request], excluded
            )
        self._background.write(txn, has_run=with_background)

        self._collect_answers(txn, batch.answers, [*self._waiters.woken_by(txn), *batch.finished, *rechecked])

    def _collect_answers(self, txn: Transaction, answers: Answers, commands: list[Command[Any]]) -> None:
        to_ask = dict.fromkeys(commands)
        txn.answer_payloads = txn.small_payloads(
            [key for command in to_ask for key in command.payload_keys(txn)]
        )
        for command in to_ask:
            try:
                if (answer := command.answer(txn)) is not None:
                    answers[command] = answer
            except PerdureError as refusal:
                answers[command] = refusal

    def _note_commit(self, txn: Transaction, batch: Batch, with_background: bool) -> None:
        now = txn.ctx.now
        self._cache.put_back(txn.runs.values(), now)
        self._background.note_commit(txn)
        if txn.has_changed_policies:
            self._policy_cache.invalidate()
        if with_background:
            self._rechecks.note_commit()

        for part in txn.decided:
            part.committed_in = txn.timeline
        for part, cost in txn.large_parts.items():
            self.operations.add(part, cost, now)
        for run_id in sorted(txn.loader.too_large):
            self.operations.add(Load(run_id), 0, now)
        if txn.loader.busy:
            self._excluded.add_busy(txn.loader.busy, now)

        self._queue.put_back(batch.postponed)
        self._queue.note_served(batch.served)
        self._lock_retries.note_locks(txn.locked, txn.runs.keys(), now)
        for command in batch.blocked:
            self._lock_retries.defer(command, now)
        for command in batch.answers:
            self._stop_waiting(command)
        for observe in self.observers:
            observe(txn)

    def _convert_to_operation(self, txn: Transaction) -> None:
        """A part has cost far more than was expected, and becomes a large operation."""
        part, now = txn.deciding, txn.ctx.now
        assert part is not None
        dirty = {*txn.ctx.changes.runs, *part.run_ids}
        self._cache.put_back((run for run in txn.runs.values() if run.id not in dirty), now)
        self.operations.add(part, 0, now)
        self._paused_until = -inf

    def _stop_waiting(self, command: Command[Any]) -> bool:
        was_waiting = self._waiters.remove(command)
        if was_waiting and isinstance(command, Lease):
            self._background.dispatcher.remove(command.task_request)
        return was_waiting

    def _roll_back(self, commands: list[Command[Any]]) -> None:
        """The runs that the step took from the cache are gone already, with whatever it did to them."""
        for command in commands:
            self._stop_waiting(command)
        self._background.invalidate()
        self._policy_cache.invalidate()

    def _note_outage(self, error: Unavailable, now: float) -> None:
        self._health.note_outage(error)
        self._paused_until = now + _OUTAGE_PAUSE
        self._start_new_timeline()

    def _start_new_timeline(self) -> None:
        """The database may have gone back, or a commit that seemed to fail may have gone through."""
        self._health.start_new_timeline()
        self._cache = RunCache()
        self._background.note_new_timeline()
        self._policy_cache.invalidate()
        self._sweep.request()

    def _quarantine(self, run_ids: set[str], now: float) -> None:
        """Leave these runs alone for a while, each for its own time, which parts the sound from the faulty."""
        self._excluded.quarantine(run_ids, now)
        self._paused_until = now + (_LOCKED_PAUSE if run_ids else _OUTAGE_PAUSE)

    def _sweep_if_due(self, now: float) -> None:
        if now < self._sweep.next_due:
            return

        self._background.invalidate()
        self.operations.invalidate()
        self._rechecks.add_all(self._waiters)
        self._sweep.restart(now)
        self._excluded.expire(now)

"""The commit loop, through which a server makes every change to its runs.

Waiting for the disk is the main cost of durability, so the loop uses group commit: it decides all the commands that
have arrived in one transaction. Each transaction goes through the same phases:

1. Load and lock what the commands need, and have the core decide them (`batch.py`).
2. Fire timers and schedules, follow up runs, and lease ready stages to workers (`background.py`).
3. Write the changes, and work out the answers (`transaction.py`).
4. Commit. Only then are the runs put back in the cache, and the answers returned.

The loop guarantees that no change is acknowledged before it is on disk, that a failed transaction leaves no changed
run in memory, and that one failing command does not fail the others (`batch_retry.py`).
"""

import logging
from collections.abc import Callable, Sequence
from math import inf
from random import Random
from typing import Any

from sqlalchemy import Connection

from perdure._shared.errors import DataLoss, Overloaded, PerdureError, Unavailable
from perdure_server.core.costs import CostLimitExceeded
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
from perdure_server.engine.coordination.follow_ups import FollowUpPart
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
from perdure_server.store.errors import Contended, Damaged
from perdure_server.store.queries import live_workers

log = logging.getLogger("perdure.server")

# The seconds for which background work pauses: `_OUTAGE_PAUSE` after an outage, and `_LOCKED_PAUSE` after a lock
# conflict or another failure.
_OUTAGE_PAUSE = 0.5
_LOCKED_PAUSE = 0.02


class Engine:
    """The commit loop's state, and one iteration of the loop.

    The engine has no thread and no clock of its own, so a simulation can drive it deterministically. Its driver
    calls `run_once` when commands arrive, and by `wake_at` at the latest. Only the driver's thread may change the
    engine.
    """

    def __init__(self, database: Database, lease_seconds: float, random: Random) -> None:
        self.lease_seconds = lease_seconds
        self.bounds = Bounds()
        # The seconds to wait before trying again for background work that another server has locked.
        self.locked_pause = _LOCKED_PAUSE
        # Functions that are called with every transaction after its commit, for metrics and notifications.
        self.observers: list[Callable[[Transaction], None]] = []
        # Gives an application's live workers on this server.
        self.local_workers: Callable[[str], live_workers.LocalWorkers] = live_workers.none
        self.operations = OperationQueue(database, random)
        self._database = database
        self._random = random
        self._ids = Ids(random)

        # Between calls of `run_once`, each unanswered command is in exactly one of `_queue`, `_lock_retries` and
        # `_waiters`.
        self._queue = CommandQueue()
        self._lock_retries = LockRetries()
        self._waiters = Waiters()
        # The commands whose callers have timed out or gone, so that their waits must end, as an ordered set. A command
        # that is still queued stays here until it has left the queue.
        self._withdrawn: dict[Command[Any], None] = {}

        self._cache = RunCache()
        self._background = BackgroundWork()
        self._rechecks = PendingRechecks()
        self._policy_cache = PolicyCache(shared=database.shared)

        self._health = DatabaseHealth(database, random)
        self._sweep = SweepTimer(database)
        self._excluded = ExcludedRuns(random, self._sweep)
        # While no command is queued, no batch starts before this time. The pause keeps the loop from spinning on
        # background work that it cannot do yet.
        self._paused_until = -inf
        # The time of the previous call of `run_once`, by which a clock that went back is noticed.
        self._last_now = -inf

    @property
    def wake_at(self) -> float:
        """The time by which `run_once` must be called again, even if no command arrives."""
        return min(self._due_at, self.operations.next_due)

    @property
    def _due_at(self) -> float:
        """The time at which the next batch is due. The transactions of large operations are not counted."""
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
    def apps_with_special_routes(self) -> frozenset[str]:
        """The applications in which a stage may be waiting on a route that is not plain. Any thread may read this."""
        return self._background.dispatcher.apps_with_special_routes

    @property
    def in_outage(self) -> bool:
        return self._health.in_outage

    @property
    def is_awaited(self) -> bool:
        """Whether any caller is waiting for a run to change or to end."""
        return any(self._waiters.run_waiters())

    def note_downtime(self) -> None:
        """Record that the server was unreachable for a while. Workers then get a full lease period to renew."""
        self._health.note_downtime()

    def run_once(self, commands: Sequence[Command[Any]], now: float) -> Answers:
        """Accept new commands, commit a batch if one is due, and advance the current large operation.

        Return the answers that are ready. They may belong to commands of earlier calls, and the new commands may be
        answered by later calls.
        """
        if now < self._last_now:
            # The clock went back. Reset the deadlines, or the loop would stay idle until the clock caught up.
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
        """Queue a command. Withdrawals, task requests and notifications skip the queue, and are noted at once."""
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
        """Answer the withdrawn commands that are waiting for an event or for a lock."""
        withdrawn, self._withdrawn = self._withdrawn, {}
        for command in withdrawn:
            if self._stop_waiting(command):
                answers[command] = command.give_up()
            elif self._lock_retries.remove(command):
                self.operations.abandon(command.parts())
                answers[command] = Overloaded(
                    "the server must wait for the run, which another server or a large operation has"
                )
            elif command in self._queue:
                self._withdrawn[command] = None

    def _commit_next_batch(self, now: float) -> Answers:
        """Take a batch from the queue, including the commands whose lock retry is due, and commit the batch."""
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
        """Advance the current large operation by at most one transaction. If it ends, retry what it blocked."""

        def transact(transaction: Command[Any]) -> Any:
            answers.update(batch_retry.commit_alone(self._try_commit, transaction, now, wait_for_locks=True))
            return answers.pop(transaction)

        if (ended := self.operations.advance(transact, now)) is not None:
            self._cache.reserve(0)
            self._lock_retries.retry_now(now)
            # The queries for timers and for queued stages have been leaving out the operation's runs, so search the
            # database again.
            self._sweep.request()
            if not self._health.in_outage:
                self._paused_until = -inf
            # A plain `PerdureError` stands for an unexpected exception. Ordinary refusals are its other subclasses.
            if type(ended.refusal) in (PerdureError, DataLoss):
                self._quarantine(set(ended.run_ids), now)

    def _try_commit(
        self, commands: list[Command[Any]], now: float, *, with_background: bool, wait_for_locks: bool
    ) -> Answers:
        """Decide and commit the commands in one transaction, and return the answers.

        With `with_background`, the transaction also fires timers and grants leases. If the database is unavailable,
        that error is every command's answer. If a part costs too much, the part becomes a large operation. Any other
        exception is raised, after the rollback.
        """
        txn, batch = None, Batch(commands)
        try:
            with self._database.writing(wait_for_locks=wait_for_locks) as connection:
                txn = self._begin(connection, now)
                batch.lock(txn, self._lock_retries.was_locked if wait_for_locks else lambda _: True)
                self._decide(txn, batch, with_background)
        except Unavailable as error:
            # If the previous transaction failed too, also fail the waiting commands, so that their callers can try
            # another server.
            commands = [*commands, *self._waiters] if self._health.in_outage else commands
            self._roll_back(commands)
            self._note_outage(error, now)
            self.operations.abandon([part for command in commands for part in command.parts()])
            return dict.fromkeys(commands, error)
        except CostLimitExceeded:
            assert txn is not None
            self._roll_back(commands)
            self._convert_to_operation(txn)
            return self._commit_before(txn.deciding, commands, now, wait_for_locks=wait_for_locks)
        except Exception as error:
            self._roll_back(commands)
            self._paused_until = now + _LOCKED_PAUSE
            if isinstance(error, Damaged):
                is_own = txn is not None and error.run_id in txn.loader.wanted | txn.runs.keys()
                suspects = {error.run_id} if is_own or txn is None else txn.loader.wanted
                self._excluded.add_damaged(dict.fromkeys(suspects, str(error)), now)
            elif not commands and not isinstance(error, Contended):
                run_ids = txn.loader.wanted if txn else set()
                log.exception(
                    "timers or dispatch failed on one of these runs: %s", ", ".join(sorted(run_ids)[:20])
                )
                self._quarantine(run_ids, now)
            raise

        self._health.note_commit(txn.ctx.awake_since)
        # If nothing changed, any work that still seems due must be locked by another server, so pause.
        has_changed = txn.ctx.changes.runs or txn.decided or txn.loader.postponed
        self._paused_until = -inf if has_changed else now + self.locked_pause

        self._note_commit(txn, batch, with_background)
        return batch.answers

    def _commit_before(
        self, overran: Part | None, commands: list[Command[Any]], now: float, *, wait_for_locks: bool
    ) -> Answers:
        """Commit the commands that came before the part that cost too much, and queue the other commands again.

        If the batch were retried whole, a series of such costly parts would roll it back again and again. The queued
        commands are removed from `commands`, so that the caller does not retry them too if this commit fails.
        """
        count = next((index for index, each in enumerate(commands) if overran in each.parts()), len(commands))
        commands[:], later = commands[:count], commands[count:]
        self._queue.put_back(later)
        self._queue.note_served(later[:1])
        if not commands:
            return {}
        return self._try_commit(commands, now, with_background=False, wait_for_locks=wait_for_locks)

    def _begin(self, connection: Connection, now: float) -> Transaction:
        if self._health.may_have_gone_back:
            self._start_new_timeline()
        if self._health.in_outage:
            # Only a write proves that the outage is over. Reads succeed on a full disk, for example.
            live_workers.probe(connection, now)

        awake_since = self._health.awake_since(now)
        policies = self._policy_cache.get(connection, now)
        ctx = DecisionContext(now, self._random, self._ids, self.lease_seconds, awake_since, policies)
        timeline, shared = self._health.timeline, self._database.shared
        txn = Transaction(connection, self._cache, ctx, timeline, self.bounds, self.operations, shared=shared)
        txn.local_workers = self.local_workers
        return txn

    def _decide(self, txn: Transaction, batch: Batch, with_background: bool) -> None:
        """Do all the work between the transaction's start and its commit."""
        rechecked = self._rechecks.recheck(txn, self._waiters) if with_background and self._rechecks else []
        txn.peek(each.watched_run for each in (*batch.commands, *rechecked) if each.watched_run)

        batch.decide(txn)
        # A decided command counts as waiting until it is answered, which is usually in this same transaction.
        for command in batch.finished:
            command.begin_wait(txn)
            self._waiters.add(command)

        if with_background:
            self.operations.look_for_unfinished(txn)
            excluded = [*self._excluded.run_ids(), *self.operations.run_ids()]
            from_reports = [each.task_request for each in batch.finished if each.task_request]
            self._background.run(txn, from_reports, excluded, self._excluded.damaged())
        self._background.write(txn, has_run=with_background)

        self._collect_answers(txn, batch.answers, [*self._waiters.woken_by(txn), *batch.finished, *rechecked])

    def _collect_answers(self, txn: Transaction, answers: Answers, commands: list[Command[Any]]) -> None:
        """Ask each command for its answer, and add those that are ready to `answers`."""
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
        """Update the engine's memory after a successful commit."""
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
        if txn.loader.damaged:
            self._excluded.add_damaged(txn.loader.damaged, now)

        self._queue.put_back(batch.postponed)
        self._queue.note_served(batch.served)
        self._lock_retries.note_locks(txn.locked, txn.runs.keys(), now)
        self._lock_retries.note_locks(txn.queues.locked, txn.queues.taken, now)
        for command in batch.blocked:
            self._lock_retries.defer(command, now)
        if txn.has_followed_up:
            self._lock_retries.retry_now(now, even_alone=False)
        for command in batch.answers:
            self._stop_waiting(command)
        for observe in self.observers:
            observe(txn)

    def _convert_to_operation(self, txn: Transaction) -> None:
        """Turn the part that was interrupted for costing too much into a large operation.

        The runs that the rolled-back transaction did not change go back into the cache.
        """
        part, now = txn.deciding, txn.ctx.now
        assert part is not None
        dirty = {*txn.ctx.changes.runs, *part.run_ids}
        self._cache.put_back((run for run in txn.runs.values() if run.id not in dirty), now)
        if isinstance(part, FollowUpPart):
            self._background.follow_ups.note_overrun(part)
        else:
            self.operations.add(part, 0, now)
        self._paused_until = -inf

    def _stop_waiting(self, command: Command[Any]) -> bool:
        """Remove the command from the waiters, and return whether it was waiting."""
        was_waiting = self._waiters.remove(command)
        if was_waiting and isinstance(command, Lease):
            self._background.dispatcher.remove(command.task_request)
        return was_waiting

    def _roll_back(self, commands: list[Command[Any]]) -> None:
        """Undo what a failed transaction did to the engine's memory.

        The run cache needs no repair: the transaction removed each run that it used, and those runs are not put
        back.
        """
        for command in commands:
            self._stop_waiting(command)
        self._background.invalidate()
        self._policy_cache.invalidate()

    def _note_outage(self, error: Unavailable, now: float) -> None:
        self._health.note_outage(error)
        self._paused_until = now + _OUTAGE_PAUSE
        self._start_new_timeline()

    def _start_new_timeline(self) -> None:
        """Drop all that is remembered of the database, which may have lost commits in an outage or a failover."""
        self._health.start_new_timeline()
        self._cache = RunCache()
        self._background.note_new_timeline()
        self._policy_cache.invalidate()
        self._sweep.request()

    def _quarantine(self, run_ids: set[str], now: float) -> None:
        """Exclude these runs from background work after an unexpected failure.

        Background work also pauses briefly, or for longer if `run_ids` is empty and so no run is to blame.
        """
        self._excluded.quarantine(run_ids, now)
        self._paused_until = now + (_LOCKED_PAUSE if run_ids else _OUTAGE_PAUSE)

    def _sweep_if_due(self, now: float) -> None:
        """If it is time, make the next transaction search the database for all work, without trusting memory."""
        if now < self._sweep.next_due:
            return

        self._background.invalidate()
        self.operations.invalidate()
        self._rechecks.add_all(self._waiters)
        self._sweep.restart(now)
        self._excluded.expire(now)

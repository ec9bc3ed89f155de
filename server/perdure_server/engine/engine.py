"""Group commit: one synchronous step decides all that has arrived, writes it, and only then answers."""

import logging
from collections.abc import Callable, Sequence
from itertools import islice
from math import inf
from random import Random
from typing import Any

from sqlalchemy import Connection

from perdure._shared.errors import PerdureError, Unavailable
from perdure_server.core.costs import Overrun
from perdure_server.core.decision import DecisionContext
from perdure_server.core.ids import Ids
from perdure_server.engine.background import BackgroundWork
from perdure_server.engine.batch import Answers, Batch
from perdure_server.engine.bounds import Bounds
from perdure_server.engine.cluster import notifications
from perdure_server.engine.cluster.notifications import PendingRechecks, ReceiveNotifications
from perdure_server.engine.command_queue import CommandQueue
from perdure_server.engine.commands.base import Command, Withdraw
from perdure_server.engine.commands.worker_commands import Lease
from perdure_server.engine.lock_retry import LockRetries
from perdure_server.engine.operations.operation import Load
from perdure_server.engine.operations.operation_queue import OperationQueue
from perdure_server.engine.parts import Part
from perdure_server.engine.policies.policy_cache import PolicyCache
from perdure_server.engine.run_cache import RunCache
from perdure_server.engine.transaction import Transaction
from perdure_server.engine.waiters import Waiters
from perdure_server.store.database import Database
from perdure_server.store.errors import Contended
from perdure_server.store.queries import live_workers

log = logging.getLogger("perdure.server")

_OUTAGE_PAUSE = 0.5
_LOCKED_PAUSE = 0.02
# How often a shared database is looked over for what another server left. No news comes through a pooler.
_SWEEP_SECONDS, _POOLED_SWEEP_SECONDS = 5, 0.25
_QUARANTINE_SECONDS = (1, 10)
_BUSY_SECONDS = 0.25
_MAX_EXCLUDED = 500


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

        # None until the first commit after a start or an outage.
        self._awake_since: float | None = None
        self.in_outage = False
        self._timeline, self._timeline_name = database.timeline, _new_name(random)
        self._paused_until = self._sweep_at = self._last_now = -inf
        # The runs that timers and dispatch step over for now, because they are faulty or another server's.
        self._excluded_until: dict[str, float] = {}

    @property
    def wake_at(self) -> float:
        return min(self._due_at, self.operations.next_due)

    @property
    def _due_at(self) -> float:
        """When the next step of the loop's own is due."""
        if self._queue:
            return -inf
        due = (
            -inf
            if self._rechecks
            else min(self._background.next_due, self._sweep_at, self._lock_retries.next_due)
        )
        return max(due, self._paused_until)

    @property
    def has_queued_commands(self) -> bool:
        return bool(self._queue)

    @property
    def is_awaited(self) -> bool:
        """Whether a caller is waiting for a run."""
        return any(self._waiters.run_waiters())

    def note_downtime(self) -> None:
        """The server could not answer for a while, so workers get a lease period to be heard again."""
        self._awake_since = None

    def run_once(self, commands: Sequence[Command[Any]], now: float) -> Answers:
        if now < self._last_now:
            # The clock went back, which must not stretch a pause.
            self._paused_until = self._sweep_at = -inf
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
                self._sweep_at = -inf
        else:
            self._queue.put(command)
        if not self.in_outage:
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
        self._sweep(now)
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

        try:
            answers |= self._commit(wanted, now)
        except Exception:
            log.debug("a batch failed, so its commands are tried one by one", exc_info=True)
            alone += wanted

        for command in alone:
            try:
                answers |= self._commit_alone(command, now, wait_for_locks=False)
            except Contended:
                self._lock_retries.defer(command, now, alone=True)
        return answers

    def _advance_operation(self, answers: Answers, now: float) -> None:
        def transact(transaction: Command[Any]) -> Any:
            answers.update(self._commit_alone(transaction, now, wait_for_locks=True))
            return answers.pop(transaction)

        if (ended := self.operations.advance(transact, now)) is not None:
            self._cache.reserve(0)
            self._lock_retries.retry_now(now)
            # The queries for timers and for queued stages have been stepping over its runs.
            self._sweep_at = -inf
            if not self.in_outage:
                self._paused_until = -inf
            if type(ended.refusal) is PerdureError:
                self._quarantine(set(ended.run_ids), now)

    def _commit_alone(self, command: Command[Any], now: float, *, wait_for_locks: bool) -> Answers:
        """Only `Contended` is raised. Any other failure is the command's answer."""
        try:
            return self._try_commit([command], now, with_background=False, wait_for_locks=wait_for_locks)
        except Contended:
            raise
        except Exception:
            log.exception("a %s command failed", type(command).__name__)
            return {command: PerdureError("the server failed at this request; its log says why")}

    def _commit(self, commands: list[Command[Any]], now: float) -> Answers:
        try:
            return self._try_commit(commands, now, with_background=True, wait_for_locks=True)
        except Contended:
            return self._try_commit(commands, now, with_background=True, wait_for_locks=False)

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
            commands = [*commands, *self._waiters] if self.in_outage else commands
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

        if self.in_outage:
            log.info("the database is back")
        self._awake_since, self.in_outage = txn.ctx.awake_since, False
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
        if self._database.timeline != self._timeline:
            self._start_new_timeline()
        if self.in_outage:
            # A full disk, for one, fails no read.
            live_workers.probe(connection, now)

        awake_since = now if self._awake_since is None else min(self._awake_since, now)
        policies = self._policy_cache.get(connection, now)
        ctx = DecisionContext(now, self._random, self._ids, self.lease_seconds, awake_since, policies)
        timeline, shared = self._timeline_name, self._database.shared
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
            excluded = [*islice(self._excluded_until, _MAX_EXCLUDED), *self.operations.run_ids()]
            self._background.run(
                txn, [each.task_request for each in batch.finished if each.task_request], excluded
            )
        self._background.write(txn, has_run=with_background)

        answers, to_ask = (
            batch.answers,
            dict.fromkeys([*self._waiters.woken_by(txn), *batch.finished, *rechecked]),
        )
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
            self._exclude(dict.fromkeys(sorted(txn.loader.busy), now + _BUSY_SECONDS))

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
        if not self.in_outage:
            log.warning("%s", error)
        self.in_outage = True
        self._paused_until = now + _OUTAGE_PAUSE
        self._start_new_timeline()

    def _start_new_timeline(self) -> None:
        """The database may have gone back, or a commit that seemed to fail may have gone through."""
        self._timeline, self._timeline_name = self._database.timeline, _new_name(self._random)
        self._cache = RunCache()
        self._background.note_new_timeline()
        self._policy_cache.invalidate()
        self._sweep_at = -inf
        self.note_downtime()

    def _quarantine(self, run_ids: set[str], now: float) -> None:
        """Leave these runs alone for a while, each for its own time, which parts the sound from the faulty."""
        self._exclude(
            {run_id: now + self._random.uniform(*_QUARANTINE_SECONDS) for run_id in sorted(run_ids)}
        )
        self._paused_until = now + (_LOCKED_PAUSE if run_ids else _OUTAGE_PAUSE)

    def _exclude(self, until: dict[str, float]) -> None:
        self._excluded_until |= until
        self._sweep_at = min([self._sweep_at, *until.values()])

    def _sweep(self, now: float) -> None:
        if now < self._sweep_at:
            return

        self._background.invalidate()
        self.operations.invalidate()
        self._rechecks.add_all(self._waiters)
        self._excluded_until = {
            run: until
            for run, until in self._excluded_until.items()
            if now < until <= now + _QUARANTINE_SECONDS[1]
        }

        regular = _POOLED_SWEEP_SECONDS if self._database.is_pooled else _SWEEP_SECONDS
        self._sweep_at = min(
            [now + regular if self._database.shared else inf, *self._excluded_until.values()]
        )


def _new_name(random: Random) -> str:
    return f"{random.getrandbits(48):012x}"

"""Group commit: one synchronous step decides all that has arrived, writes it, and only then answers."""

import logging
from collections.abc import Sequence
from math import inf
from random import Random
from typing import Any

from perdure._errors import PerdureError, Unavailable
from perdure_server.core.moment import Ids, Moment
from perdure_server.engine.cache import RunCache
from perdure_server.engine.commands import Command, Withdraw
from perdure_server.engine.dispatch import Dispatcher
from perdure_server.engine.parking import Parking
from perdure_server.engine.scheduler import Scheduler
from perdure_server.engine.step import Step
from perdure_server.engine.timers import Timers
from perdure_server.engine.worker_commands import Lease
from perdure_server.store.database import Database

log = logging.getLogger("perdure.server")

# For each command that is done: its answer, or the error to raise to its caller.
Answers = dict[Command[Any], Any]

_OUTAGE_PAUSE = 0.5
_LOCKED_PAUSE = 0.05
# How often a shared database is looked over for what another server left.
_SWEEP_SECONDS = 5
_QUARANTINE_SECONDS = (1, 10)


class Engine:
    """It has no thread and no clock of its own: its driver calls `step`, again by `wake_at` at the latest."""

    def __init__(self, database: Database, lease_seconds: float, random: Random) -> None:
        self.lease_seconds = lease_seconds
        # How long to leave work that another server has locked.
        self.locked_pause = _LOCKED_PAUSE
        self._database = database
        self._random = random
        self._ids = Ids(random)

        self._cache = RunCache()
        self._parking = Parking()
        self._dispatcher = Dispatcher()
        self._timers = Timers()
        self._scheduler = Scheduler()

        # None until the first commit after a start or an outage.
        self._awake_since: float | None = None
        self._in_outage = False
        self._paused_until = -inf
        self._sweep_at = -inf
        self._quarantined_until: dict[str, float] = {}

    @property
    def wake_at(self) -> float:
        due = (
            -inf
            if self._dispatcher.has_work
            else min(self._timers.next_due, self._scheduler.next_due, self._sweep_at)
        )
        return max(due, self._paused_until)

    @property
    def is_awaited(self) -> bool:
        """Whether a caller is waiting for a run."""
        return self._parking.has_run_waiters

    def was_away(self) -> None:
        """The server could not answer for a while, so workers get a lease period to be heard again."""
        self._awake_since = None

    def step(self, commands: Sequence[Command[Any]], now: float) -> Answers:
        to_decide = [command for command in commands if not isinstance(command, (Withdraw, Lease))]
        # A request for tasks needs no transaction unless there may be work for it.
        for lease in (command for command in commands if isinstance(command, Lease)):
            self._parking.add(lease)
            self._dispatcher.add(lease.poll)
            self._paused_until = self._paused_until if self._in_outage else -inf

        answers: Answers = {}
        if to_decide or now >= self.wake_at:
            self._sweep(now)
            answers = self._commit_what_can_be(to_decide, now)

        for command in commands:
            if isinstance(command, Withdraw) and self._unpark(command.command):
                answers[command.command] = command.command.give_up()
        return answers

    def _commit_what_can_be(self, commands: list[Command[Any]], now: float) -> Answers:
        try:
            return self._commit(commands, now, background=True)
        except Exception:
            log.debug("a batch failed, so its commands are tried one by one", exc_info=True)

        answers: Answers = {}
        for command in commands:
            try:
                answers |= self._commit([command], now, background=False)
            except Exception:
                log.exception("a %s command failed", type(command).__name__)
                answers[command] = PerdureError("the server failed at this request; its log says why")
        return answers

    def _commit(self, commands: list[Command[Any]], now: float, *, background: bool) -> Answers:
        """One transaction. With `background`, it also fires timers and grants leases."""
        awake_since = now if self._awake_since is None else self._awake_since
        moment = Moment(now, self._random, self._ids, self.lease_seconds, awake_since)
        step = None

        try:
            with self._database.writing() as connection:
                step = Step(connection, self._cache, moment, shared=self._database.shared)
                answers = self._decide(step, commands, background)
        except Unavailable as error:
            self._roll_back(commands)
            self._note_outage(error, now)
            return dict.fromkeys(commands, error)
        except Exception:
            self._roll_back(commands)
            if not commands:
                self._quarantine(step.wanted if step else set(), now)
            raise

        if self._in_outage:
            log.info("the database is back")
        self._awake_since, self._in_outage = awake_since, False
        # With nothing changed, work that still seems due is locked by another server.
        self._paused_until = (
            -inf if moment.changes.runs or step.schedules or commands else now + self.locked_pause
        )

        self._cache.put_back(step.runs.values(), now)
        for command in answers:
            self._unpark(command)
        return answers

    def _decide(self, step: Step, commands: list[Command[Any]], background: bool) -> Answers:
        # Every server locks in this order: schedules, then runs.
        step.load_schedules({command.schedule_key for command in commands if command.schedule_key})
        step.load(run_id for command in commands for run_id in command.run_ids())
        step.load_receipts({(command.app, command.request_id) for command in commands if command.request_id})

        answers: Answers = {}
        for command in commands:
            try:
                command.decide(step)
            except PerdureError as refusal:
                answers[command] = refusal
            else:
                self._parking.add(command)

        if background:
            excluded = list(self._quarantined_until)
            self._timers.fire(step, excluded)
            self._scheduler.tick(step)
            passing = [each.poll for each in commands if each.poll and each not in answers]
            self._dispatcher.dispatch(step, passing, excluded)

        step.write()
        self._timers.note_set(step)
        self._scheduler.note_changes(step, ticked=background)
        self._dispatcher.note_ready(step)

        for command in dict.fromkeys([*self._parking.woken_by(step), *commands]):
            try:
                if command not in answers and (answer := command.answer(step)) is not None:
                    answers[command] = answer
            except PerdureError as refusal:
                answers[command] = refusal
        return answers

    def _unpark(self, command: Command[Any]) -> bool:
        was_parked = self._parking.remove(command)
        if was_parked and isinstance(command, Lease):
            self._dispatcher.remove(command.poll)
        return was_parked

    def _roll_back(self, commands: list[Command[Any]]) -> None:
        """The runs that the step took from the cache are gone already, with whatever it did to them."""
        for command in commands:
            self._unpark(command)
        self._forget()

    def _forget(self) -> None:
        self._dispatcher.forget()
        self._timers.forget()
        self._scheduler.forget()

    def _note_outage(self, error: Unavailable, now: float) -> None:
        if not self._in_outage:
            log.warning("%s", error)
        self._in_outage = True
        self._paused_until = now + _OUTAGE_PAUSE
        self.was_away()

    def _quarantine(self, run_ids: set[str], now: float) -> None:
        """Leave these runs alone for a while, each for its own time, which parts the sound from the faulty."""
        log.exception("timers or dispatch failed on one of these runs: %s", ", ".join(sorted(run_ids)[:20]))
        for run_id in run_ids:
            self._quarantined_until[run_id] = now + self._random.uniform(*_QUARANTINE_SECONDS)
        self._sweep_at = min([self._sweep_at, *self._quarantined_until.values()])
        self._paused_until = now + (_LOCKED_PAUSE if run_ids else _OUTAGE_PAUSE)

    def _sweep(self, now: float) -> None:
        if now < self._sweep_at:
            return

        self._forget()
        self._quarantined_until = {
            run: until for run, until in self._quarantined_until.items() if until > now
        }
        regular = now + _SWEEP_SECONDS if self._database.shared else inf
        self._sweep_at = min([regular, *self._quarantined_until.values()])

"""Group commit: one synchronous step decides all that has arrived, writes it, and only then answers."""

import logging
from collections.abc import Callable, Sequence
from math import inf
from random import Random
from typing import Any

from perdure._errors import PerdureError, Unavailable
from perdure_server.core.moment import Ids, Moment
from perdure_server.engine import news
from perdure_server.engine.agenda import Agenda
from perdure_server.engine.cache import RunCache
from perdure_server.engine.commands import Command, Withdraw
from perdure_server.engine.deferrals import Deferrals
from perdure_server.engine.news import Doubts, Hear
from perdure_server.engine.parking import Parking
from perdure_server.engine.rulebook import Rulebook
from perdure_server.engine.step import Step
from perdure_server.engine.worker_commands import Lease
from perdure_server.store import rosters
from perdure_server.store.database import Database
from perdure_server.store.errors import Contended

log = logging.getLogger("perdure.server")

# For each command that is done: its answer, or the error to raise to its caller.
Answers = dict[Command[Any], Any]

_OUTAGE_PAUSE = 0.5
_LOCKED_PAUSE = 0.02
# How often a shared database is looked over for what another server left. No news comes through a pooler.
_SWEEP_SECONDS, _POOLED_SWEEP_SECONDS = 5, 0.25
_QUARANTINE_SECONDS = (1, 10)


class Engine:
    """It has no thread and no clock of its own: its driver calls `step`, again by `wake_at` at the latest."""

    def __init__(self, database: Database, lease_seconds: float, random: Random) -> None:
        self.lease_seconds = lease_seconds
        # How long to leave work that another server has locked.
        self.locked_pause = _LOCKED_PAUSE
        # Each is shown every step that is committed.
        self.observers: list[Callable[[Step], None]] = []
        self._database = database
        self._random = random
        self._ids = Ids(random)

        self._cache = RunCache()
        self._parking = Parking()
        self._agenda = Agenda()
        self._deferrals = Deferrals()
        self._doubts = Doubts()
        self._rulebook = Rulebook(shared=database.shared)

        # None until the first commit after a start or an outage.
        self._awake_since: float | None = None
        self.in_outage = False
        self._timeline = database.timeline
        self._timeline_name = f"{random.getrandbits(48):012x}"
        self._paused_until = self._sweep_at = self._last_now = -inf
        self._quarantined_until: dict[str, float] = {}

    @property
    def wake_at(self) -> float:
        due = -inf if self._doubts else min(self._agenda.next_due, self._sweep_at, self._deferrals.next_due)
        return max(due, self._paused_until)

    @property
    def is_awaited(self) -> bool:
        """Whether a caller is waiting for a run."""
        return any(self._parking.run_waiters())

    def was_away(self) -> None:
        """The server could not answer for a while, so workers get a lease period to be heard again."""
        self._awake_since = None

    def step(self, commands: Sequence[Command[Any]], now: float) -> Answers:
        if now < self._last_now:
            # The clock went back, which must not stretch a pause.
            self._paused_until = self._sweep_at = -inf
            self._rulebook.forget()
        self._last_now = now

        to_decide = [command for command in commands if not self._take_in(command)]
        answers: Answers = {}
        if to_decide or now >= self.wake_at:
            self._sweep(now)
            together, alone = self._deferrals.take_due(now)
            answers = self._commit_what_can_be(together + to_decide, alone, now)

        for withdrawn in (command.command for command in commands if isinstance(command, Withdraw)):
            if self._unpark(withdrawn):
                answers[withdrawn] = withdrawn.give_up()
            elif self._deferrals.remove(withdrawn):
                answers[withdrawn] = Unavailable("the server is waiting for another, which holds a lock")
        return answers

    def _take_in(self, command: Command[Any]) -> bool:
        """Deal with a command that needs no transaction of its own. Return whether it was one."""
        if isinstance(command, Lease):
            self._parking.add(command)
            self._agenda.dispatcher.add(command.poll)
        elif isinstance(command, Hear):
            heard = news.read(command.items, self._parking, self._doubts)
            self._agenda.hear(heard)
            if heard.calls_for_a_sweep:
                self._sweep_at = -inf
        else:
            return isinstance(command, Withdraw)

        if not self.in_outage:
            self._paused_until = -inf
        return True

    def _commit_what_can_be(
        self, together: list[Command[Any]], alone: list[Command[Any]], now: float
    ) -> Answers:
        answers: Answers = {}
        try:
            try:
                answers = self._commit(together, now, background=True, patient=True)
            except Contended:
                answers = self._commit(together, now, background=True, patient=False)
        except Exception:
            log.debug("a batch failed, so its commands are tried one by one", exc_info=True)
            alone = alone + together

        for command in alone:
            try:
                answers |= self._commit([command], now, background=False, patient=False)
            except Contended:
                self._deferrals.defer(command, now, solitary=True)
            except Exception:
                log.exception("a %s command failed", type(command).__name__)
                answers[command] = PerdureError("the server failed at this request; its log says why")
        return answers

    def _commit(
        self, commands: list[Command[Any]], now: float, *, background: bool, patient: bool
    ) -> Answers:
        """One transaction. With `background`, it also fires timers and grants leases."""
        step = None

        try:
            with self._database.writing(patient=patient) as connection:
                if self._database.timeline != self._timeline:
                    self._distrust()
                if self.in_outage:
                    # A full disk, for one, fails no read.
                    rosters.probe(connection, now)

                awake_since = now if self._awake_since is None else min(self._awake_since, now)
                in_force = self._rulebook.in_force(connection, now)
                moment = Moment(now, self._random, self._ids, self.lease_seconds, awake_since, in_force)
                step = Step(
                    connection, self._cache, moment, self._timeline_name, shared=self._database.shared
                )
                deferred = self._lock(step, commands, patient)
                answers = self._decide(step, [each for each in commands if each not in deferred], background)
        except Unavailable as error:
            self._roll_back(commands)
            self._note_outage(error, now)
            return dict.fromkeys(commands, error)
        except Exception as error:
            self._roll_back(commands)
            self._paused_until = now + _LOCKED_PAUSE
            if not commands and not isinstance(error, Contended):
                self._quarantine(step.wanted if step else set(), now)
            raise

        if self.in_outage:
            log.info("the database is back")
        self._awake_since, self.in_outage = awake_since, False
        # With nothing changed, work that still seems due is locked by another server.
        has_changed = moment.changes.runs or step.schedules or len(deferred) < len(commands)
        self._paused_until = -inf if has_changed else now + self.locked_pause

        self._note_commit(step, answers, deferred, background)
        return answers

    def _lock(self, step: Step, commands: list[Command[Any]], patient: bool) -> Sequence[Command[Any]]:
        """Return the commands that must be put off. Every server locks in this order: schedules, runs, gates."""
        step.load_schedules({command.schedule_key for command in commands if command.schedule_key})

        run_ids = {run_id for command in commands for run_id in command.run_ids()}
        stuck = set(filter(self._deferrals.is_stuck, run_ids)) if patient else run_ids
        step.load(run_ids - stuck)
        if stuck:
            step.load_if_free(stuck)
        return [each for each in commands if not each.can_do_without(step.locked)] if step.locked else ()

    def _decide(self, step: Step, commands: list[Command[Any]], background: bool) -> Answers:
        step.load_receipts({(command.app, command.request_id) for command in commands if command.request_id})
        step.load_runs_with_keys(
            {(each.app, each.idempotency_key) for each in commands if each.idempotency_key}
        )
        doubted = self._look_into_doubts(step) if background and self._doubts else []
        step.peek(each.watched_run for each in (*commands, *doubted) if each.watched_run)

        answers: Answers = {}
        for command in commands:
            try:
                command.decide(step)
            except PerdureError as refusal:
                answers[command] = refusal
            else:
                self._parking.add(command)

        if background:
            passing = [each.poll for each in commands if each.poll and each not in answers]
            self._agenda.work(step, passing, list(self._quarantined_until))
        self._agenda.write(step, has_worked=background)

        to_ask = dict.fromkeys([*self._parking.woken_by(step), *commands, *doubted])
        step.for_answers = step.small_payloads(
            [key for command in to_ask for key in command.payload_keys(step)]
        )
        for command in to_ask:
            try:
                if command not in answers and (answer := command.answer(step)) is not None:
                    answers[command] = answer
            except PerdureError as refusal:
                answers[command] = refusal
        return answers

    def _look_into_doubts(self, step: Step) -> list[Command[Any]]:
        ended = [
            key for key, attempt in step.attempts(self._doubts.attempts).items() if not attempt.result_digest
        ]
        step.load_if_free({run_id for run_id, _, _ in ended})
        step.ended_elsewhere = set(ended)
        return [command for command in self._doubts.waiters if command in self._parking]

    def _note_commit(
        self, step: Step, answers: Answers, deferred: Sequence[Command[Any]], background: bool
    ) -> None:
        now = step.moment.now
        self._cache.put_back(step.runs.values(), now)
        self._agenda.note_commit(step)
        if step.has_changed_policies:
            self._rulebook.forget()
        if background and self._doubts:
            self._doubts = Doubts(attempts={key for key in step.ended_elsewhere if key[0] in step.locked})

        self._deferrals.note_locks(step.locked, set(step.runs), now)
        for command in deferred:
            self._deferrals.defer(command, now)
        for command in answers:
            self._unpark(command)
        for observe in self.observers:
            observe(step)

    def _unpark(self, command: Command[Any]) -> bool:
        was_parked = self._parking.remove(command)
        if was_parked and isinstance(command, Lease):
            self._agenda.dispatcher.remove(command.poll)
        return was_parked

    def _roll_back(self, commands: list[Command[Any]]) -> None:
        """The runs that the step took from the cache are gone already, with whatever it did to them."""
        for command in commands:
            self._unpark(command)
        self._agenda.forget()
        self._rulebook.forget()

    def _note_outage(self, error: Unavailable, now: float) -> None:
        if not self.in_outage:
            log.warning("%s", error)
        self.in_outage = True
        self._paused_until = now + _OUTAGE_PAUSE
        self._distrust()

    def _distrust(self) -> None:
        """The database may have gone back, or a commit that seemed to fail may have gone through."""
        self._timeline, self._timeline_name = self._database.timeline, f"{self._random.getrandbits(48):012x}"
        self._cache = RunCache()
        self._agenda.forget()
        self._rulebook.forget()
        self._sweep_at = -inf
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

        self._agenda.forget()
        self._doubts = Doubts(set(self._parking.run_waiters()), set(self._parking.watched_attempts()))
        self._quarantined_until = {
            run: until for run, until in self._quarantined_until.items() if until > now
        }

        regular = _POOLED_SWEEP_SECONDS if self._database.is_pooled else _SWEEP_SECONDS
        self._sweep_at = min(
            [now + regular if self._database.shared else inf, *self._quarantined_until.values()]
        )

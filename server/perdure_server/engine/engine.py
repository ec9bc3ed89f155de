"""Group commit: one synchronous step decides all that has arrived, writes it, and only then answers."""

import logging
from collections.abc import Callable, Sequence
from itertools import islice
from math import inf
from random import Random
from typing import Any

from sqlalchemy import Connection

from perdure._errors import Overloaded, PerdureError, Unavailable
from perdure_server.core.moment import Ids, Moment, Overrun
from perdure_server.engine import news
from perdure_server.engine.agenda import Agenda
from perdure_server.engine.backlog import Backlog
from perdure_server.engine.batch import Answers, Batch
from perdure_server.engine.bounds import Bounds
from perdure_server.engine.cache import RunCache
from perdure_server.engine.commands import Command, Withdraw
from perdure_server.engine.deferrals import Deferrals
from perdure_server.engine.news import Doubts, Hear
from perdure_server.engine.operation import Load
from perdure_server.engine.operations import Operations
from perdure_server.engine.parking import Parking
from perdure_server.engine.parts import Part
from perdure_server.engine.rulebook import Rulebook
from perdure_server.engine.step import Step
from perdure_server.engine.worker_commands import Lease
from perdure_server.store import rosters
from perdure_server.store.database import Database
from perdure_server.store.errors import Contended

log = logging.getLogger("perdure.server")

_OUTAGE_PAUSE = 0.5
_LOCKED_PAUSE = 0.02
# How often a shared database is looked over for what another server left. No news comes through a pooler.
_SWEEP_SECONDS, _POOLED_SWEEP_SECONDS = 5, 0.25
_QUARANTINE_SECONDS = (1, 10)
_BUSY_SECONDS = 0.25
_MOST_EXCLUDED = 500


class Engine:
    """It has no thread and no clock of its own: its driver calls `step`, again by `wake_at` at the latest.

    A command may be answered in a later step than the one that it was given to.
    """

    def __init__(self, database: Database, lease_seconds: float, random: Random) -> None:
        self.lease_seconds = lease_seconds
        self.bounds = Bounds()
        # How long to leave work that another server has locked.
        self.locked_pause = _LOCKED_PAUSE
        # Each is shown every step that is committed.
        self.observers: list[Callable[[Step], None]] = []
        self.operations = Operations(database, random)
        self._database = database
        self._random = random
        self._ids = Ids(random)

        self._backlog = Backlog()
        self._cache = RunCache()
        self._parking = Parking()
        self._agenda = Agenda()
        self._deferrals = Deferrals()
        self._doubts = Doubts()
        self._rulebook = Rulebook(shared=database.shared)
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
        if self._backlog:
            return -inf
        due = -inf if self._doubts else min(self._agenda.next_due, self._sweep_at, self._deferrals.next_due)
        return max(due, self._paused_until)

    @property
    def has_backlog(self) -> bool:
        return bool(self._backlog)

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

        for command in commands:
            self._take_in(command)
        answers = self._take_a_batch(now) if now >= self._due_at else {}
        if self.operations:
            self._advance_operation(answers, now)
        self._end_waits(answers)
        return answers

    def _take_in(self, command: Command[Any]) -> None:
        if isinstance(command, Withdraw):
            self._withdrawn[command.command] = None
            return

        if isinstance(command, Lease):
            self._parking.add(command)
            self._agenda.dispatcher.add(command.poll)
        elif isinstance(command, Hear):
            heard = news.read(command.items, self._parking, self._doubts)
            self._agenda.hear(heard)
            if heard.calls_for_a_sweep:
                self._sweep_at = -inf
        else:
            self._backlog.put(command)
        if not self.in_outage:
            self._paused_until = -inf

    def _end_waits(self, answers: Answers) -> None:
        withdrawn, self._withdrawn = self._withdrawn, {}
        for command in withdrawn:
            if self._unpark(command):
                answers[command] = command.give_up()
            elif self._deferrals.remove(command):
                self.operations.abandon(command.parts())
                answers[command] = Overloaded(
                    "the server must wait for the run, which another server or a large operation has"
                )
            elif command in self._backlog:
                self._withdrawn[command] = None

    def _take_a_batch(self, now: float) -> Answers:
        self._sweep(now)
        together, alone = self._deferrals.take_due(now)
        self._backlog.put_back(together)

        answers: Answers = {}
        wanted = []
        for command in self._backlog.take_batch():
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
                answers |= self._commit_alone(command, now, patient=False)
            except Contended:
                self._deferrals.defer(command, now, solitary=True)
        return answers

    def _advance_operation(self, answers: Answers, now: float) -> None:
        def transact(transaction: Command[Any]) -> Any:
            answers.update(self._commit_alone(transaction, now, patient=True))
            return answers.pop(transaction)

        if (ended := self.operations.advance(transact, now)) is not None:
            self._cache.keep_free(0)
            self._deferrals.hurry(now)
            # The queries for timers and for queued stages have been stepping over its runs.
            self._sweep_at = -inf
            if not self.in_outage:
                self._paused_until = -inf
            if type(ended.refusal) is PerdureError:
                self._quarantine(set(ended.run_ids), now)

    def _commit_alone(self, command: Command[Any], now: float, *, patient: bool) -> Answers:
        """Only `Contended` is raised. Any other failure is the command's answer."""
        try:
            return self._try_commit([command], now, background=False, patient=patient)
        except Contended:
            raise
        except Exception:
            log.exception("a %s command failed", type(command).__name__)
            return {command: PerdureError("the server failed at this request; its log says why")}

    def _commit(self, commands: list[Command[Any]], now: float) -> Answers:
        try:
            return self._try_commit(commands, now, background=True, patient=True)
        except Contended:
            return self._try_commit(commands, now, background=True, patient=False)

    def _try_commit(
        self, commands: list[Command[Any]], now: float, *, background: bool, patient: bool
    ) -> Answers:
        """One transaction. With `background`, it also fires timers and grants leases."""
        step, batch = None, Batch(commands)
        try:
            with self._database.writing(patient=patient) as connection:
                step = self._begin(connection, now)
                batch.lock(step, self._deferrals.is_stuck if patient else lambda _: True)
                self._decide(step, batch, background)
        except Unavailable as error:
            # Once a second try has failed too, the callers that are waiting had better go to another server.
            commands = [*commands, *self._parking] if self.in_outage else commands
            self._roll_back(commands)
            self._note_outage(error, now)
            self.operations.abandon([part for command in commands for part in command.parts()])
            return dict.fromkeys(commands, error)
        except Overrun:
            assert step is not None
            self._roll_back(commands)
            self._hand_over(step)
            return self._commit_before(step.deciding, commands, now, patient=patient)
        except Exception as error:
            self._roll_back(commands)
            self._paused_until = now + _LOCKED_PAUSE
            if not commands and not isinstance(error, Contended):
                run_ids = step.loader.wanted if step else set()
                log.exception(
                    "timers or dispatch failed on one of these runs: %s", ", ".join(sorted(run_ids)[:20])
                )
                self._quarantine(run_ids, now)
            raise

        if self.in_outage:
            log.info("the database is back")
        self._awake_since, self.in_outage = step.moment.awake_since, False
        # With nothing changed, work that still seems due is locked by another server.
        has_changed = step.moment.changes.runs or step.decided or step.loader.postponed
        self._paused_until = -inf if has_changed else now + self.locked_pause

        self._note_commit(step, batch, background)
        return batch.answers

    def _commit_before(
        self, overran: Part | None, commands: list[Command[Any]], now: float, *, patient: bool
    ) -> Answers:
        """Commit what came before the part that overran, or a series of such parts would hold everyone up.

        The rest are removed from `commands`, so that they are not tried again if this fails.
        """
        count = next((index for index, each in enumerate(commands) if overran in each.parts()), len(commands))
        commands[:], later = commands[:count], commands[count:]
        self._backlog.put_back(later)
        self._backlog.note_served(later[:1])
        return self._try_commit(commands, now, background=False, patient=patient) if commands else {}

    def _begin(self, connection: Connection, now: float) -> Step:
        if self._database.timeline != self._timeline:
            self._distrust()
        if self.in_outage:
            # A full disk, for one, fails no read.
            rosters.probe(connection, now)

        awake_since = now if self._awake_since is None else min(self._awake_since, now)
        in_force = self._rulebook.in_force(connection, now)
        moment = Moment(now, self._random, self._ids, self.lease_seconds, awake_since, in_force)
        timeline, shared = self._timeline_name, self._database.shared
        return Step(connection, self._cache, moment, timeline, self.bounds, self.operations, shared=shared)

    def _decide(self, step: Step, batch: Batch, background: bool) -> None:
        doubted = self._doubts.look_into(step, self._parking) if background and self._doubts else []
        step.peek(each.watched_run for each in (*batch.commands, *doubted) if each.watched_run)

        batch.decide(step)
        for command in batch.finished:
            self._parking.add(command)

        if background:
            self.operations.look_for_unfinished(step)
            excluded = [*islice(self._excluded_until, _MOST_EXCLUDED), *self.operations.run_ids()]
            self._agenda.work(step, [each.poll for each in batch.finished if each.poll], excluded)
        self._agenda.write(step, has_worked=background)

        answers, to_ask = (
            batch.answers,
            dict.fromkeys([*self._parking.woken_by(step), *batch.finished, *doubted]),
        )
        step.for_answers = step.small_payloads(
            [key for command in to_ask for key in command.payload_keys(step)]
        )
        for command in to_ask:
            try:
                if (answer := command.answer(step)) is not None:
                    answers[command] = answer
            except PerdureError as refusal:
                answers[command] = refusal

    def _note_commit(self, step: Step, batch: Batch, background: bool) -> None:
        now = step.moment.now
        self._cache.put_back(step.runs.values(), now)
        self._agenda.note_commit(step)
        if step.has_changed_policies:
            self._rulebook.forget()
        if background:
            self._doubts.note_commit()

        for part in step.decided:
            part.done_in = step.timeline
        for part, cost in step.handed_over.items():
            self.operations.add(part, cost, now)
        for run_id in sorted(step.loader.too_large):
            self.operations.add(Load(run_id), 0, now)
        if step.loader.busy:
            self._exclude(dict.fromkeys(sorted(step.loader.busy), now + _BUSY_SECONDS))

        self._backlog.put_back(batch.postponed)
        self._backlog.note_served(batch.served)
        self._deferrals.note_locks(step.locked, step.runs.keys(), now)
        for command in batch.blocked:
            self._deferrals.defer(command, now)
        for command in batch.answers:
            self._unpark(command)
        for observe in self.observers:
            observe(step)

    def _hand_over(self, step: Step) -> None:
        """A part has cost far more than was expected, and becomes a large operation."""
        part, now = step.deciding, step.moment.now
        assert part is not None
        spoilt = {*step.moment.changes.runs, *part.run_ids}
        self._cache.put_back((run for run in step.runs.values() if run.id not in spoilt), now)
        self.operations.add(part, 0, now)
        self._paused_until = -inf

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
        self._timeline, self._timeline_name = self._database.timeline, _new_name(self._random)
        self._cache = RunCache()
        self._agenda.distrust()
        self._rulebook.forget()
        self._sweep_at = -inf
        self.was_away()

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

        self._agenda.forget()
        self.operations.forget()
        self._doubts.add_all(self._parking)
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

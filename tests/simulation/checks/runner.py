"""Calls the checks before each transaction, after each commit, and at the end of a seed."""

from collections import Counter, defaultdict
from copy import deepcopy
from math import inf

from tests.simulation import features
from tests.simulation.checks import (
    approvals,
    blobs,
    controls,
    polls,
    promptness,
    reruns,
    results,
    streams,
    ticks,
    waits,
)
from tests.simulation.checks.answers import Answers
from tests.simulation.checks.limits import Limits
from tests.simulation.checks.local_steps import LocalSteps
from tests.simulation.checks.outcomes import Outcomes
from tests.simulation.coordination.callers import RETENTION_SECONDS, EntityCall
from tests.simulation.coordination.checks.runner import Coordination
from tests.simulation.timeline import require

# Reading `waiting_on` costs more than a transaction does, so it is checked only after every eighth commit.
_WAITING_ON_EVERY = 8


class Checks:
    def __init__(self, world):
        # The simulated time of the last change, by run id or schedule name.
        self.changed_at = {}
        # The last simulated time at which any server was working on a large operation.
        self.busy_at = -inf
        # Under these two faults, a limiter may learn of an attempt's end only in a later commit, or from its audit
        # after a crash.
        self.limiters_update_at_once = {"contended", "locked limiter"}.isdisjoint(world.faults.kinds)
        self.limits = Limits(world.stored, world.tally, follows_breakers=self.limiters_update_at_once)
        self._local_steps = LocalSteps(world.stored, self.limits, world.tally)
        self.answers = Answers(world.timeline, world.stored, self._local_steps, world.tally)
        # Each reader's copy of a stream.
        self.streams = []
        # The version of each history, by its run, its stage and its id.
        self.versions = {}

        self._world = world
        self._outcomes = Outcomes(world.stored)
        self._coordination = Coordination() if features.coordinates(world.features) else None
        # These describe the server whose transaction is running. `clock` is the time to check decisions against:
        # the server's clock or, for a large operation, the time at which the operation was decided.
        self.clock, self._transaction_clock, self._is_first_transaction = 0.0, 0.0, False
        # Every command that has reached a server, by its request id.
        self._commands = {}
        self._discarded_signals = Counter()

    def before_transaction(self, commands, clock, *, is_first):
        self.clock, self._transaction_clock, self._is_first_transaction = clock, clock, is_first
        promptness.check(self._world, clock)
        for command in commands:
            self._outcomes.note_command(command)
            self._local_steps.note_command(command)
            mutation = command.send if isinstance(command, EntityCall) else command
            self._commands[mutation.request_id] = mutation

    def after_commit(self, written):
        """Record the rows that a commit wrote, and run the checks on them.

        `written` must hold whole operations, each with the receipt of its request. For a large operation,
        large_operations.py provides all of its rows at once.
        """
        world, stored, tally, clock = self._world, self._world.stored, self._world.tally, self.clock
        commit = stored.apply_commit(written)
        commit.local_steps = self._local_steps.find_in(commit)
        for (run_id, _), stage in sorted(commit.stages.items()):
            world.timeline.note(
                "stage", run_id, stage.name, stage.status.value, stage.attempt_count, stage.limiter
            )

        # The commands that took effect in this commit, by the run or the schedule that they name.
        applied, commands = defaultdict(list), [*map(self._commands.get, commit.receipts)]
        for command in commands:
            applied[getattr(command.request, "run_id", command.schedule_key)].append(command)

        self._outcomes.check(commit)
        reruns.check(stored, commit, applied, clock, tally)
        approvals.check(commit, applied, clock, tally)
        approvals.check_accepted(stored, applied)
        polls.check(stored, commit, clock, tally)
        kept_from = clock - RETENTION_SECONDS if features.has_retention(world.features) else -inf
        controls.check(commit, applied, kept_from, tally)
        ticks.check(stored, commit, applied, clock, tally, after_downtime=self._is_first_transaction)
        promptness.check_leases(commit, max(clock, self._transaction_clock), world.lease_seconds)
        self.limits.check(commit, clock, clocks_agree=len({each.offset for each in world.servers}) == 1)
        self.answers.note_commit(commit)
        if self._coordination is not None:
            self._coordination.after_commit(world, commit, commands, applied)

        self.changed_at |= dict.fromkeys(commit.schedules, world.timeline.now)
        tally["commits that changed a run"] += bool(commit.runs)
        for run in commit.runs.values():
            self.changed_at[run.id] = world.timeline.now
            self._discarded_signals[run.id] += waits.count_reruns_of_waits(stored, run, applied[run.id])
            waits.check(stored, run, self._discarded_signals[run.id])
            if tally["commits that changed a run"] % _WAITING_ON_EVERY == 0 and not world.pieces.are_pending:
                waits.check_waiting_on(stored, run, world.database.connection, clock)
        if (
            "blobs" in world.features
            and tally["commits"] % _WAITING_ON_EVERY == 0
            and not world.pieces.are_pending
        ):
            blobs.check(world.database.connection, tally)
        world.database.connection.rollback()

    def check_answer(self, command, answer):
        self.answers.check(command, answer)
        if self._coordination is not None:
            self._coordination.check_answer(command, answer, self._world.tally)

    def snapshot(self):
        """Return the checks' state, for `after_data_loss` to restore if the database goes back to this moment."""
        return self.answers.snapshot(), self.limits.snapshot(), deepcopy(self._coordination)

    def after_data_loss(self, written, snapshot):
        """Reset the checks to the snapshot, so that they treat everything after the snapshot as if it had never
        happened.
        """
        world = self._world
        former = {run.id: run.version for run in world.stored.runs.values()}
        world.stored.clear()
        world.stored.apply_commit(written, is_whole_database=True)

        self.changed_at = dict.fromkeys(
            [*former, *world.stored.runs, *world.stored.schedules], world.timeline.now
        )
        answers, limits, self._coordination = snapshot
        self.limits.restore_snapshot(limits)
        self.answers.restore_snapshot(answers, [command for each in world.servers for command in each.calls])

        for run_id, version in former.items():
            run = world.stored.runs.get(run_id)
            world.tally["runs lost with the data"] += run is None
            world.tally["runs set back"] += run is not None and run.version < version

    def at_end(self):
        world = self._world
        require(not world.stored.open_runs(), "a run never ended")
        for run_id in self.answers.deleted_runs:
            left = world.database.tables_that_mention(run_id)
            require(not left, "a deleted run left rows behind:", run_id, left)
        self.answers.check_all_again()
        if self._coordination is not None:
            self._coordination.at_end(world)
        streams.check(self.streams, world.stored, world.database.connection, world.tally)
        results.check(world.stored, world.database.connection, world.tally)
        if "blobs" in world.features:
            blobs.check(world.database.connection, world.tally)

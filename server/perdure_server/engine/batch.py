"""The commands of one step, and how far the step gets with each."""

from collections.abc import Callable, Sequence
from typing import Any

from perdure._shared.errors import PerdureError, Unavailable
from perdure_server.engine.command_queue import PARTS_PER_BATCH
from perdure_server.engine.commands.base import Command
from perdure_server.engine.parts import Outcome, Part
from perdure_server.engine.transaction import Transaction

# For each command that is done: its answer, or the error to raise to its caller.
Answers = dict[Command[Any], Any]


class Batch:
    """It serves for one try at a step. What it records counts only if that step is committed."""

    def __init__(self, commands: Sequence[Command[Any]]) -> None:
        self.commands = commands
        self.answers: Answers = {}
        # Those whose every part is decided, and those that must go on in the next step or wait for a lock.
        self.finished: list[Command[Any]] = []
        self.postponed: list[Command[Any]] = []
        self.blocked: list[Command[Any]] = []
        # Those that have had some of the step's room.
        self.served: list[Command[Any]] = []
        self._uncommitted = [
            [part for part in command.parts() if part.committed_in is None] for command in commands
        ]

    def lock(self, txn: Transaction, was_locked: Callable[[str], bool]) -> None:
        """Every server locks in this order: schedules, runs, limiters. A run that `is_stuck` is not waited for."""
        parts = [
            part
            for each in self._uncommitted
            for part in each[:PARTS_PER_BATCH]
            if not part.is_large_operation
        ]
        txn.load_schedules({part.schedule_key for part in parts if part.schedule_key})

        run_ids = [run_id for part in parts for run_id in part.run_ids]
        recently_locked = dict.fromkeys(filter(was_locked, run_ids))
        txn.loader.load(
            [run_id for run_id in run_ids if run_id not in recently_locked] if recently_locked else run_ids
        )
        if recently_locked:
            txn.loader.load_if_free(recently_locked)
        txn.load_records(parts)

    def decide(self, txn: Transaction) -> None:
        for command, parts in zip(self.commands, self._uncommitted, strict=True):
            count = len(txn.decided)
            try:
                if len(parts) < len(command.parts()):
                    _refuse_if_lost(txn, command)
                outcomes = {_decide(txn, command, part) for part in parts[:PARTS_PER_BATCH]}
            except PerdureError as refusal:
                self.answers[command] = refusal
                self.served.append(command)
                continue

            is_served = len(txn.decided) > count
            if Outcome.POSTPONED in outcomes or (is_served and len(parts) > PARTS_PER_BATCH):
                self.postponed.append(command)
            else:
                (self.blocked if Outcome.BLOCKED in outcomes else self.finished).append(command)
            if is_served:
                self.served.append(command)


def _decide(txn: Transaction, command: Command[Any], part: Part) -> Outcome:
    part.flow = command.flow
    if part.refusal is not None:
        raise part.refusal
    return txn.decide(part)


def _refuse_if_lost(txn: Transaction, command: Command[Any]) -> None:
    """What an earlier step committed must not be acknowledged if the database may have gone back since."""
    if any(part.committed_in not in (None, txn.timeline) for part in command.parts()):
        raise Unavailable("the server's database was away while this request was being stored")

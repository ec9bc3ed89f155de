"""Locks and decides the commands of one transaction, and records how far each command got."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from perdure._shared.errors import PerdureError, Unavailable
from perdure_server.engine.command_queue import PARTS_PER_BATCH
from perdure_server.engine.commands.base import Command
from perdure_server.engine.parts import Outcome, Part
from perdure_server.engine.transaction import Transaction

# Maps each command that is done to its answer, or to the exception to raise to its caller.
Answers = dict[Command[Any], Any]


class Batch:
    """The commands of one try at a transaction. The results recorded here count only if that transaction commits."""

    def __init__(self, commands: Sequence[Command[Any]]) -> None:
        self.commands = commands
        self.answers: Answers = {}
        # After `decide`, each command is in exactly one of `answers` (if it was refused), `finished`, `postponed`
        # and `blocked`. A finished command has had all of its parts decided.
        self.finished: list[Command[Any]] = []
        # The commands that did not fit in this transaction, and continue in the next one.
        self.postponed: list[Command[Any]] = []
        # The commands that must wait for another server's lock or for a large operation.
        self.blocked: list[Command[Any]] = []
        # The commands that had a part decided, or were refused. Their callers go to the back of the round-robin.
        self.served: list[Command[Any]] = []
        # For each command, the parts that no earlier transaction has committed.
        self._uncommitted = [
            [part for part in command.parts() if part.committed_in is None] for command in commands
        ]

    def lock(self, txn: Transaction, was_locked: Callable[[Hashable], bool]) -> None:
        """Load and lock the schedules, admission queues and runs that the commands need.

        To avoid deadlocks, every server waits for locks in that order, and for no lock afterwards. `was_locked` says
        whether a run or a queue was recently found locked. If it still is, it is skipped without waiting.
        """
        parts = [
            part
            for each in self._uncommitted
            for part in each[:PARTS_PER_BATCH]
            if not part.is_large_operation
        ]
        txn.load_schedules({part.schedule_key for part in parts if part.schedule_key})
        if keys := {key for part in parts for key in (part.queue_key, part.second_queue_key) if key}:
            txn.queues.take([key for key in keys if not was_locked(key)], wait=True)
            txn.queues.take(keys)
            for part in parts:
                if part.queue_key and (taken := txn.queues.taken.get(part.queue_key)):
                    part.choose_runs(taken.queue)

        run_ids = [run_id for part in parts for run_id in part.run_ids]
        recently_locked = dict.fromkeys(filter(was_locked, run_ids))
        txn.loader.load(
            [run_id for run_id in run_ids if run_id not in recently_locked] if recently_locked else run_ids
        )
        if recently_locked:
            txn.loader.load_if_free(recently_locked)
        txn.load_records(parts)

    def decide(self, txn: Transaction) -> None:
        """Decide as many parts as the transaction's budget allows, and sort the commands by the result."""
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
    part.fairness_key = command.fairness_key
    if part.refusal is not None:
        raise part.refusal
    for run_id in txn.loader.damaged.keys() & part.run_ids if txn.loader.damaged else ():
        part.handle_damaged_run(txn, run_id)
    return txn.decide(part)


def _refuse_if_lost(txn: Transaction, command: Command[Any]) -> None:
    """Refuse a command if one of its parts was committed before an outage or a failover, which may have lost it."""
    if any(part.may_be_lost(txn) for part in command.parts()):
        raise Unavailable("the server's database was away while this request was being stored")

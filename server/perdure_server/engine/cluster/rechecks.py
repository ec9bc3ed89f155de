"""Wakes this server's waiting commands for changes that another server has committed.

A local transaction wakes its waiters directly. Another server's transaction is noticed only through a notification, or
at the engine's regular search of the database. Either one marks the waiters that may be affected, and the next
transaction checks those against the database.
"""

from itertools import islice
from typing import Any

from perdure_server.core.changes import AttemptKey
from perdure_server.engine.commands.base import Command
from perdure_server.engine.transaction import Transaction
from perdure_server.engine.waiters import Waiters

_RECHECKS_PER_TRANSACTION = 1_000


class PendingRechecks:
    """The waiting commands and watched attempts that must be checked against the database."""

    def __init__(self) -> None:
        # Both are ordered sets. An entry is removed only after the transaction that checked it has committed.
        self.commands: dict[Command[Any], None] = {}
        self.attempts: dict[AttemptKey, None] = {}
        # The ended attempts whose runs the current transaction could not load. A later transaction checks them again.
        self._locked_attempts: list[AttemptKey] = []
        # The commands and attempts that the current transaction is checking.
        self._in_progress: tuple[list[Command[Any]], list[AttemptKey]] = ([], [])

    def __bool__(self) -> bool:
        return bool(self.commands or self.attempts)

    def add_all(self, waiters: Waiters) -> None:
        self.commands |= dict.fromkeys(waiters.run_waiters())
        self.attempts |= dict.fromkeys(waiters.watched_attempts())

    def recheck(self, txn: Transaction, waiters: Waiters) -> list[Command[Any]]:
        """Check a limited number of the pending commands and attempts.

        Put the attempts that were ended without a worker's result in `txn.ended_elsewhere`. Return the commands that
        are still waiting, so that the caller asks them for an answer again.
        """
        commands, attempts = (
            list(islice(self.commands, _RECHECKS_PER_TRANSACTION)),
            list(islice(self.attempts, _RECHECKS_PER_TRANSACTION)),
        )
        self._in_progress = (commands, attempts)
        ended = [key for key, attempt in txn.attempts(attempts).items() if not attempt.was_reported]
        txn.loader.load_if_free(dict.fromkeys(run_id for run_id, _, _ in ended))
        txn.ended_elsewhere = {key for key in ended if key[0] not in txn.locked}
        self._locked_attempts = [key for key in ended if key[0] in txn.locked]
        return [command for command in commands if command in waiters]

    def note_commit(self) -> None:
        (commands, attempts), self._in_progress = self._in_progress, ([], [])
        for command in commands:
            self.commands.pop(command, None)
        for key in attempts:
            self.attempts.pop(key, None)
        if attempts:
            self.attempts |= dict.fromkeys(self._locked_attempts)

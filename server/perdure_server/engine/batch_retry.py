"""Retries a batch of commands whose transaction failed, so that one command cannot fail the others.

A batch is tried in up to three ways:

1. All commands together, waiting briefly for rows that another server has locked.
2. After a lock conflict, all commands together again, this time without waiting for any lock.
3. After any further failure, each command in a transaction of its own. A command that still meets a lock is retried
   later (`lock_retry.py`), and a command that still raises an exception is answered with an error.
"""

import logging
from collections.abc import Sequence
from typing import Any, Protocol

from perdure._shared.errors import DataLoss, PerdureError
from perdure_server.engine.batch import Answers
from perdure_server.engine.commands.base import Command
from perdure_server.engine.lock_retry import LockRetries
from perdure_server.store.errors import Contended, Damaged

log = logging.getLogger("perdure.server")


class TryCommit(Protocol):
    """Commits the commands in one transaction and returns their answers, or rolls back and raises.

    The call may remove commands from the list. It has then queued them again, and the caller must not retry them.
    """

    def __call__(
        self, commands: list[Command[Any]], now: float, *, with_background: bool, wait_for_locks: bool
    ) -> Answers: ...


def commit(
    try_commit: TryCommit,
    together: list[Command[Any]],
    alone: Sequence[Command[Any]],
    lock_retries: LockRetries,
    now: float,
) -> Answers:
    """Commit `together` as one batch with the background work, and then each command of `alone` by itself."""
    answers: Answers = {}
    try:
        answers = _commit_together(try_commit, together, now)
    except Exception:
        log.debug("a batch failed, so its commands are tried one by one", exc_info=True)
        alone = [*alone, *together]

    for command in alone:
        try:
            answers |= commit_alone(try_commit, command, now, wait_for_locks=False)
        except Contended:
            lock_retries.defer(command, now, alone=True)
    return answers


def commit_alone(
    try_commit: TryCommit, command: Command[Any], now: float, *, wait_for_locks: bool
) -> Answers:
    """Commit one command by itself. `Contended` is raised, but any other failure becomes the command's answer."""
    try:
        return try_commit([command], now, with_background=False, wait_for_locks=wait_for_locks)
    except Contended:
        raise
    except Damaged as error:
        return {command: DataLoss(str(error))}
    except Exception:
        log.exception("a %s command failed", type(command).__name__)
        return {command: PerdureError("the server failed at this request; its log says why")}


def _commit_together(try_commit: TryCommit, commands: list[Command[Any]], now: float) -> Answers:
    try:
        return try_commit(commands, now, with_background=True, wait_for_locks=True)
    except Contended:
        return try_commit(commands, now, with_background=True, wait_for_locks=False)

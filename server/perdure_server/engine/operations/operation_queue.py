"""Queues a server's large operations, and drives the first one.

Only one operation runs at a time, so that at most one is in memory. It advances by at most one transaction in each
iteration of the commit loop, so ordinary batches are committed in between.
"""

import logging
from collections import Counter, deque
from collections.abc import Callable, Collection, Hashable, Iterator
from concurrent.futures import Future
from itertools import chain, islice
from math import inf
from random import Random
from typing import Any, NamedTuple

from perdure._shared.errors import DataLoss, PerdureError, Unavailable
from perdure_server.engine.operations.operation import (
    Operation,
    OperationScript,
    OperationTransaction,
    finish_committed,
)
from perdure_server.engine.parts import Part
from perdure_server.engine.transaction import Transaction
from perdure_server.store.database import Database
from perdure_server.store.errors import Contended, Damaged
from perdure_server.store.queries import operations as stored

log = logging.getLogger("perdure.server")

Submit = Callable[[Callable[[], Any]], "Future[Any]"]

_CONTENDED_PAUSE, _FAILURE_PAUSE = 0.02, 0.5
_MAX_EXCLUDED = 200


class _Entry(NamedTuple):
    script: OperationScript
    # None if the script only applies the remaining pieces of an operation that was found committed in the database.
    operation: Operation | None = None
    reserved: frozenset[Hashable] = frozenset()
    fairness_key: Hashable = None


def _call_inline(function: Callable[[], Any]) -> "Future[Any]":
    done: Future[Any] = Future()
    try:
        done.set_result(function())
    except Exception as error:
        done.set_exception(error)
    return done


class OperationQueue:
    def __init__(self, database: Database, random: Random) -> None:
        # Starts a function and returns its future. The default calls it inline, and `Writer` substitutes another
        # thread.
        self.submit: Submit = _call_inline
        self._database = database
        self._random = random
        self._queue: deque[_Entry] = deque()
        # For each run id and schedule key, how many queued operations will change it. Ordinary transactions leave those
        # runs and schedules alone.
        self._reserved: Counter[Hashable] = Counter()
        # The transaction or the future that the first operation is waiting for. None until that operation has begun.
        self._awaited: OperationTransaction | Future[Any] | None = None
        # After a lock conflict or a failure, the first operation is not advanced before this time.
        self._try_at = -inf
        self._has_searched = False

    def __bool__(self) -> bool:
        return bool(self._queue)

    def __contains__(self, key: object) -> bool:
        """Whether an operation has reserved this run id or schedule key."""
        if not self._queue:
            return False
        return key in self._reserved or (self.current is not None and key in self.current.reserved)

    @property
    def current(self) -> Operation | None:
        return self._queue[0].operation if self._queue else None

    @property
    def next_due(self) -> float:
        if not self._queue or (isinstance(self._awaited, Future) and not self._awaited.done()):
            return inf
        return self._try_at

    def run_ids(self) -> Iterator[str]:
        """Return the ids of runs that operations will change, up to a limit, for timers and dispatch to leave out."""
        reserved = chain(self._reserved, self.current.reserved if self.current else ())
        return islice((each for each in reserved if isinstance(each, str)), _MAX_EXCLUDED)

    def add(self, part: Part, cost: int, now: float) -> None:
        operation = Operation(self._database, self._random, part, cost, now)
        part.is_large_operation = True
        self._reserved.update(operation.reserved)
        self._queue.append(
            _Entry(operation.script(), operation, frozenset(operation.reserved), part.fairness_key)
        )

    def abandon(self, parts: Collection[Part]) -> None:
        """Drop the request of each of these parts that is a large operation and has not begun.

        The parts' calls have ended, so the server's memory limits no longer count those requests, and their memory must
        be freed.
        """
        large_parts = {part for part in parts if part.is_large_operation}
        waiting = islice(self._queue, self._awaited is not None, None) if large_parts else ()
        for entry in waiting:
            if entry.operation is not None and entry.operation.part in large_parts:
                entry.operation.abandon()

    def invalidate(self) -> None:
        self._has_searched, self._try_at = False, -inf

    def look_for_unfinished(self, txn: Transaction) -> None:
        """Queue the operations that are committed but not fully applied, as after a crash of any server.

        The database is searched at most once after each call of `invalidate`.
        """
        if not self._has_searched and all(entry.operation for entry in self._queue):
            own = self.current and self.current.id
            found = [each for each in stored.committed(txn.connection) if each != own]
            self._queue += [_Entry(finish_committed(operation_id)) for operation_id in found]
        self._has_searched = True

    def advance(self, transact: Callable[[OperationTransaction], Any], now: float) -> Part | None:
        """Advance the first operation by at most one transaction. If the operation has ended, return its part.

        `transact` commits a transaction. It returns the transaction's answer or error, or raises `Contended`.
        """
        # If `_try_at` is further ahead than any pause, the clock went back, and the pause is ignored.
        if self.next_due == inf or now < self._try_at <= now + _FAILURE_PAUSE:
            return None

        self._try_at = -inf
        try:
            if not isinstance(self._awaited, OperationTransaction):
                self._resume(None if self._awaited is None else _outcome_of(self._awaited), now)
            if isinstance(self._awaited, OperationTransaction):
                answer = transact(self._awaited)
                self._resume(answer if isinstance(answer, Exception) else answer[0], now)
        except Contended:
            self._try_at = now + _CONTENDED_PAUSE
        except (StopIteration, PerdureError):
            return self._end_first()
        return None

    def _resume(self, outcome: Any, now: float) -> None:
        """Send a result, or throw an error, into the first operation's script, and take the script's next request."""
        script = self._queue[0].script
        if isinstance(outcome, Exception):
            self._try_at = now + _FAILURE_PAUSE
        wanted = script.throw(outcome) if isinstance(outcome, Exception) else script.send(outcome)
        self._awaited = wanted if isinstance(wanted, OperationTransaction) else self.submit(wanted)

    def _end_first(self) -> Part:
        _, operation, reserved, fairness_key = self._queue.popleft()
        self._awaited = None
        self._reserved -= Counter(reserved)
        part = operation.part if operation else Part()
        part.is_large_operation = False
        # Move this caller's other operations to the back, for fairness. The sort is stable, so each caller's order
        # is kept.
        self._queue = deque(sorted(self._queue, key=lambda entry: entry.fairness_key == fairness_key))
        return part


def _outcome_of(future: "Future[Any]") -> Any:
    error = future.exception()
    if error is None:
        return future.result()
    if isinstance(error, Unavailable):
        return error
    if isinstance(error, Damaged):
        return DataLoss(str(error))
    log.error("a large operation failed", exc_info=error)
    return PerdureError("the server failed at this request; its log says why")

"""Carries out a large operation: a change that would stall the commit loop, such as the start of 100,000 stages.

The commit loop sets the affected runs aside and keeps serving all other runs. The operation has five phases:

1. Mark: set `busy_until` in the rows of the runs, so that other servers leave them alone.
2. Prepare: decide the part on another thread, from a database snapshot (`preparing.py`).
3. Store: save the resulting writes as *pieces*, which change nothing yet (`store/queries/operations.py`).
4. Commit: in one transaction, check that nothing which was read has changed, and write the runs' own rows.
5. Apply: carry out the pieces, one in each transaction.

A crash before the commit leaves the runs unchanged. After the commit, any server can apply the remaining pieces. The
busy mark only avoids wasted work: it is the check in phase 4 that makes the operation safe.
"""

from collections.abc import Callable, Generator, Hashable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import inf
from random import Random
from typing import Any

from perdure._shared.errors import PerdureError, Unavailable
from perdure._shared.limits import MIB
from perdure_server.core.changes import Changes
from perdure_server.core.ids import Ids
from perdure_server.engine.commands.base import Command
from perdure_server.engine.operations.preparing import PreparedOperation
from perdure_server.engine.parts import Part
from perdure_server.engine.run_cache import RunCache
from perdure_server.engine.run_loader import MAX_BUSY_SECONDS
from perdure_server.engine.schedules.tick_store import OPEN
from perdure_server.engine.transaction import Transaction
from perdure_server.store import bulk
from perdure_server.store.database import Database
from perdure_server.store.queries import coordination, receipt_reads, run_reads, schedules
from perdure_server.store.queries import operations as stored

_STORED_AT_ONCE_BYTES = MIB
# A run's busy mark lasts a base time, plus a time for each byte of the work. The total doubles after each try that
# could not be committed.
_BUSY_SECONDS, _BUSY_SECONDS_PER_BYTE = 5, 0.25 / MIB


class OperationTransaction(Command[tuple[Any]]):
    """Runs a function in a transaction of its own.

    The answer is the function's result in a tuple, because an answer of None would mean that the command is still
    waiting.
    """

    def __init__(self, function: Callable[[Transaction], Any]) -> None:
        super().__init__("")
        self._function = function

    def decide(self, txn: Transaction) -> None:
        self._result = self._function(txn)

    def answer(self, txn: Transaction) -> tuple[Any]:
        return (self._result,)


# An operation is written as a generator. It yields a transaction to commit, or a function to call on the operation
# thread, and is sent back the result.
OperationScript = Generator[OperationTransaction | Callable[[], Any], Any, None]


class Load(Part):
    """A part that changes nothing. As a large operation, it brings a large run into the cache."""

    def __init__(self, run_id: str) -> None:
        self.run_ids = [run_id]


class Operation:
    def __init__(self, database: Database, random: Random, part: Part, cost: int, now: float) -> None:
        self.part = part
        # The ids of the runs, and the keys of the schedule and the queue, that ordinary transactions must leave alone.
        self.reserved: set[Hashable] = {*part.run_ids, *filter(None, [part.schedule_key, part.queue_key])}
        self._database = database
        self._random = Random(random.getrandbits(64))
        self.id = Ids(self._random).make(now)
        self._cost = cost
        # The part is decided as of this time, when the operation was queued. This server has not changed the part's
        # runs since, and has renewed none of their leases.
        self.decided_at = now
        # `Transaction.timeline` when the runs were marked busy. If it changes, the database may have lost commits, and
        # the operation must not commit.
        self._timeline = ""
        self._marked_until: float | None = None
        self._is_finished = False

    def script(self) -> OperationScript:
        """Run the operation's phases, and release its runs if it does not complete.

        If the part ends up neither committed nor refused, the commit loop decides it again later.
        """
        try:
            if not self.part.is_abandoned and (prepare := (yield OperationTransaction(self._mark_busy))):
                yield from self._carry_out(prepare)
        except PerdureError as error:
            self.part.refusal = error

        while not self._is_finished:
            with suppress(Unavailable):
                yield OperationTransaction(self._release)
                self._is_finished = True

    def abandon(self) -> None:
        """Drop the request of a caller that left before the operation began. The script then only releases the runs."""
        self.part.is_large_operation = False
        run_ids, self.part = self.part.run_ids, Part()
        self.part.run_ids, self.part.is_abandoned = run_ids, True

    def _carry_out(self, prepare: Callable[[], PreparedOperation]) -> OperationScript:
        prepared = yield prepare
        self.reserved.update(prepared.txn.runs)
        count = 0
        while pieces_to_store := (yield partial(_next_pieces, prepared.pieces)):
            yield OperationTransaction(partial(self._store, list(enumerate(pieces_to_store, count))))
            count += len(pieces_to_store)

        # Once this transaction has committed, any server can finish the operation after a crash.
        if not (yield OperationTransaction(partial(self._commit, prepared, count))):
            self.part.tries += 1
            return
        while count and (yield OperationTransaction(partial(self._apply, prepared))):
            pass

        self.part.refusal = prepared.refusal
        self.part.committed_in = self._timeline if prepared.refusal is None else None
        self._is_finished = True

    def _mark_busy(self, txn: Transaction) -> Callable[[], PreparedOperation] | None:
        """Mark the runs busy, and return the function that prepares the operation, or None if a run is already busy."""
        runs = run_reads.runs(txn.connection, self.part.run_ids, "FOR UPDATE")
        if any(map(txn.loader.is_busy, runs)):
            return None

        size = sum(run.size for run in runs)
        if txn.shared and runs:
            seconds = _BUSY_SECONDS + max(size, self._cost // 2) * _BUSY_SECONDS_PER_BYTE
            seconds = min(seconds * 2 ** min(self.part.tries, 4), MAX_BUSY_SECONDS)
            self._marked_until = txn.ctx.now + seconds
            stored.set_busy_until(txn.connection, [run.id for run in runs], self._marked_until)

        cache = RunCache()
        cache.put_back(filter(None, map(txn.cache.take, self.part.run_ids)), txn.ctx.now)
        # While stages are being changed, their memory use in bytes is about three quarters of their cost.
        txn.cache.reserve(max(size, self._cost * 3 // 4))
        self._timeline = txn.timeline

        random, ids = self._random, Ids(self._random)
        ctx = replace(txn.ctx, now=self.decided_at, random=random, ids=ids, changes=Changes(), max_cost=inf)
        busy_until, piece_cost = {run.id: run.busy_until for run in runs}, txn.bounds.piece

        def prepare() -> PreparedOperation:
            prepared = PreparedOperation(self._database, self.part, cache, ctx, busy_until)
            prepared.encode(self.id, piece_cost)
            return prepared

        return prepare

    def _store(self, pieces: list[tuple[int, bytes]], txn: Transaction) -> None:
        stored.store(txn.connection, self.id, pieces, txn.ctx.now)

    def _commit(self, prepared: PreparedOperation, piece_count: int, txn: Transaction) -> bool:
        """Commit the operation. Return False if what the decision read has changed, or if stored pieces were lost."""
        if txn.timeline != self._timeline or not self._is_current(prepared, txn):
            return False
        if piece_count and not stored.commit(txn.connection, self.id, piece_count, txn.ctx.now):
            return False

        for group in prepared.commit_writes:
            bulk.write(txn.connection, *group)
        # Apply the ended attempts to their limiters in this transaction, because after a crash no server would know
        # of them.
        decided = prepared.txn.ctx.changes
        txn.ctx.changes.ended, txn.ctx.changes.stopped = decided.ended, decided.stopped
        for key, taken in prepared.txn.queues.taken.items():
            txn.queues.taken[key].queue = taken.queue
        if not piece_count:
            self._finish(prepared, txn)
        return True

    def _is_current(self, prepared: PreparedOperation, txn: Transaction) -> bool:
        """Lock the schedule, the queues and the runs, and return whether all that the decision read is unchanged."""
        connection, decided, key = txn.connection, prepared.txn, self.part.schedule_key
        schedule_rows = schedules.load(connection, [key] if key else [], "FOR UPDATE")
        txn.queues.take_even_if_reserved(set(decided.queues.taken), wait=True)
        runs = run_reads.runs(connection, prepared.run_versions, "FOR UPDATE")
        new_runs = (run for run in decided.runs.values() if run.id not in prepared.run_versions)
        new_keys = [(run.app, run.idempotency_key) for run in new_runs if run.idempotency_key]
        new_keys += [(app, key) for _, key, app, _ in decided.joined_starts]
        for app, digests in decided.required_blobs if prepared.refusal is None else ():
            txn.require_blobs(app, digests)
        return (
            not (decided.locked or prepared.is_blocked)
            and all(
                txn.queues.taken[key].original == each.original for key, each in decided.queues.taken.items()
            )
            and coordination.entities(connection, decided.entities, "FOR UPDATE")
            == {key: entity for key, entity in decided.entities.items() if entity}
            and {(each.app, each.name): each.version for each in schedule_rows} == prepared.schedule_versions
            and {run.id: run.version for run in runs} == prepared.run_versions
            and not receipt_reads.receipts(connection, [receipt[:2] for receipt in decided.receipts])
            and not run_reads.earlier_starts(connection, new_keys)
            # A tick's decision depends on which of the schedule's runs are open, and a rerun may have reopened one
            # since.
            and all(
                seen.issuperset(schedules.run_ids(connection, *each, OPEN))
                for each, seen in decided.open_runs_seen.items()
            )
        )

    def _apply(self, prepared: PreparedOperation, txn: Transaction) -> bool:
        """Apply the next piece, or finish the operation. Return whether there is more to do."""
        if txn.timeline != self._timeline:
            raise Unavailable("the server's database was replaced while this request was being stored")
        if stored.apply_next(txn.connection, self.id, txn.ctx.now):
            return True
        self._finish(prepared, txn)
        return False

    def _finish(self, prepared: PreparedOperation, txn: Transaction) -> None:
        """Clear the runs' busy marks, and pass the changes to `txn`, which caches the runs and wakes their waiters."""
        decided, now = prepared.txn, txn.ctx.now
        stored.set_busy_until(txn.connection, prepared.run_versions, now)
        for run in decided.runs.values():
            run.operation, run.busy_until = None, now
        txn.cache.reserve(0)
        txn.adopt_changes(decided)

    def _release(self, txn: Transaction) -> None:
        """Clear the busy marks of an operation that did not complete, and have its uncommitted pieces discarded.

        No lease could be renewed while the operation had the runs. Setting `busy_until` to now gives their workers a
        full lease period to renew, as `_finish` does.
        """
        runs, now = run_reads.runs(txn.connection, self.part.run_ids, "FOR UPDATE"), txn.ctx.now
        ours = [run.id for run in runs if run.busy_until == self._marked_until or not txn.loader.is_busy(run)]
        stored.set_busy_until(txn.connection, ours, now)
        stored.give_up(txn.connection, self.id)
        for cached in filter(None, map(txn.cache.peek, ours)):
            cached.busy_until = now


def finish_committed(operation_id: str) -> OperationScript:
    """Apply the remaining pieces of a committed operation, whose own server may have died."""
    while (
        yield OperationTransaction(lambda txn: stored.apply_next(txn.connection, operation_id, txn.ctx.now))
    ):
        pass


def _next_pieces(pieces: Iterator[bytes]) -> list[bytes]:
    """Encode and return as many pieces as one transaction should store. The list is empty when none are left."""
    taken, bytes_left = [], _STORED_AT_ONCE_BYTES
    for piece in pieces:
        taken.append(piece)
        if (bytes_left := bytes_left - len(piece)) <= 0:
            break
    return taken

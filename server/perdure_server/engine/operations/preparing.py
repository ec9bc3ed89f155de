"""Decides a large operation and encodes its writes, on a separate thread, while the commit loop goes on.

This module reads from database snapshots and writes nothing. `operation.py` stores and commits the result.
"""

from collections.abc import Iterator
from itertools import chain
from sys import maxsize

from perdure._shared.errors import PerdureError
from perdure_server.core.changes import Copy
from perdure_server.core.coordination.store import NotYet
from perdure_server.core.decision import DecisionContext
from perdure_server.core.payloads import PayloadKey
from perdure_server.engine.bounds import Bounds
from perdure_server.engine.parts import Part
from perdure_server.engine.run_cache import RunCache
from perdure_server.engine.transaction import Transaction
from perdure_server.store import bulk
from perdure_server.store.database import Database
from perdure_server.store.queries import blob_references, operations, payload_reads, writes

# The committing transaction writes the rows of at most this many new runs. Any further rows go into the pieces.
_NEW_RUNS_IN_COMMIT = 100
_UNBOUNDED = maxsize // 4


class _SnapshotTransaction(Transaction):
    """A transaction on a read-only database snapshot. `write_now` only saves its writes, for the later commit."""

    held_writes: list[tuple[bulk.Write, ...]]

    def write_now(self, *to_write: bulk.Write) -> None:
        self.held_writes.append(to_write)


class PreparedOperation:
    """A part that has been decided, and whose changes exist only in memory."""

    def __init__(
        self,
        database: Database,
        part: Part,
        cache: RunCache,
        ctx: DecisionContext,
        busy_until: dict[str, float],
    ) -> None:
        """Decide the part. `busy_until` maps each run's id to that column's value before the run was marked busy."""
        self._database = database
        self.refusal: PerdureError | None = None
        # The part could not be decided yet, or the decision is known to be out of date, so nothing is to be committed.
        self.is_blocked = False
        # Set by `encode`: the writes of the committing transaction. Each tuple is one call of `bulk.write`.
        self.commit_writes: list[tuple[bulk.Write, ...]] = []
        # Set by `encode`: the remaining writes, encoded lazily. There are none if everything fits in the commit.
        self.pieces: Iterator[bytes] = iter(())

        with database.reading() as connection:
            bounds = Bounds(transaction=_UNBOUNDED, part=_UNBOUNDED)
            self.txn = txn = _SnapshotTransaction(connection, cache, ctx, "", bounds, (), shared=True)
            txn.held_writes, txn.loader.lock, txn.queues.takes_locks = [], "", False
            txn.load_schedules([part.schedule_key] if part.schedule_key else [])
            txn.loader.load(part.run_ids)
            txn.load_records([part])

            # The operation commits only if the schedule, and the runs that it has read, still have their versions.
            self.schedule_versions = {key: schedule.version for key, schedule in txn.schedules.items()}
            for run in txn.runs.values():
                run.busy_until = busy_until.get(run.id, 0.0)

            try:
                if not txn.locked:
                    part.decide(txn)
            except PerdureError as refusal:
                self.refusal = refusal.with_traceback(None)
            except NotYet:
                self.is_blocked = True
            self.run_versions = {run.id: run.version for run in txn.runs.values() if run.stored_status}
            txn.finalize()
            self._contents = txn.contents()

    def encode(self, operation_id: str, piece_cost: int) -> None:
        """Divide the writes between the committing transaction and pieces that cost about `piece_cost` each."""
        txn, changes = self.txn, self.txn.ctx.changes
        runs = sorted(changes.runs.values(), key=lambda run: run.id not in self.run_versions)
        own = [*txn.held_writes, txn.request_records()]
        contents = chain(self._contents, self._copies(piece_cost))
        removals = writes.removals(changes, txn.ctx.now)
        if changes.cost <= piece_cost or not runs:
            self.commit_writes = [*own, (*writes.of_runs(runs), *contents), tuple(removals)]
            return

        for run in runs:
            run.operation = operation_id
        in_commit = len(self.run_versions) + _NEW_RUNS_IN_COMMIT
        later_runs = chain.from_iterable(map(writes.of_runs, writes.in_groups(runs[in_commit:])))
        pieces = chain(
            operations.split(chain(later_runs, contents), piece_cost), operations.split(removals, piece_cost)
        )
        if (first := next(pieces, None)) is not None:
            self.pieces = chain([first], pieces)
        else:
            # Only applying the last piece clears the mark.
            for run in runs:
                run.operation = None
        self.commit_writes = [*own, tuple(writes.of_runs(runs[:in_commit]))]

    def _copies(self, max_bytes: int) -> Iterator[bulk.Write]:
        """Yield the writes of copied payloads, reading about `max_bytes` of the originals at a time.

        These reads use later database snapshots than the decision did. That is safe: a change to an original changes
        its run's version, and the commit is then refused. So it is if an original is gone.
        """
        group: dict[PayloadKey, Copy] = {}
        bytes_left, wanted = max_bytes, self.txn.ctx.changes.copies
        for number, (key, copy) in enumerate(wanted.items(), 1):
            group[key], bytes_left = copy, bytes_left - copy.size - 1_024
            if bytes_left <= 0 or number == len(wanted):
                try:
                    with self._database.reading() as connection:
                        found = payload_reads.copies(connection, group)
                except KeyError:
                    self.is_blocked = True
                    return
                yield writes.of_payloads(found)
                yield blob_references.of_copies(self.txn.ctx.changes, found)
                group, bytes_left = {}, max_bytes

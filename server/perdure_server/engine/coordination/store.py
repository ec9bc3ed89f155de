"""Gives the core's rules of coordination, which do no I/O, access to other runs, queues and entities."""

from bisect import bisect_right
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from math import inf
from operator import itemgetter

from perdure.v1.run_pb2 import Error
from perdure_server.core.attempts import failures
from perdure_server.core.changes import Watch
from perdure_server.core.coordination.store import EarlierStart, NotYet
from perdure_server.core.costs import VISIT_COST
from perdure_server.core.model.admission import AdmissionQueue, QueueKey, limiter_of
from perdure_server.core.model.entity import Entity, EntityKey
from perdure_server.core.model.run import Run
from perdure_server.core.model.unread_signals import CallState
from perdure_server.core.payloads import Payload, PayloadKey
from perdure_server.engine.coordination.queue_set import TakenQueue
from perdure_server.engine.transaction import Transaction
from perdure_server.store.errors import Contended
from perdure_server.store.queries import coordination, run_reads, signal_reads

_WAITING_PER_READ = 50
_WATCHES_PER_READ = 500


class Store:
    """A `CoordinationStore` over one transaction. It keeps nothing itself, so any number may be made."""

    def __init__(
        self,
        txn: Transaction,
        excluded: Container[str] = (),
        max_cost: float = inf,
        damaged: Container[str] = (),
    ) -> None:
        self._txn = txn
        self._excluded = excluded
        self._max_cost = max_cost
        self._damaged = damaged

    def run(self, app: str, run_id: str) -> Run | None:
        txn = self._txn
        if run_id in self._excluded:
            raise NotYet
        if run_id not in txn.runs:
            txn.loader.load_if_free([run_id])
        if run_id in txn.locked:
            raise NotYet
        return txn.find(app, run_id)

    def with_stages(self, run: Run) -> Run:
        return self._txn.with_stages(run)

    def failure(self, run: Run) -> tuple[str, Error]:
        position = run.failed_position
        assert position is not None
        stage = run.stages.get(position) or run_reads.stage(self._txn.connection, run.id, position)
        if stage.error_size:
            return stage.name, failures.from_payload(self.payload((run.id, position, Payload.ERROR.value)))
        return stage.name, Error.FromString(stage.error or b"")

    def payload(self, key: PayloadKey) -> str:
        return self._txn.payloads([key])[key]

    def queue(self, app: str, name: str) -> AdmissionQueue:
        queues, key = self._txn.queues, (app, name)
        if key not in queues.taken:
            queues.take([key])
        if key in queues.locked:
            raise NotYet
        return queues.taken[key].queue

    def first_waiting(self, queue: AdmissionQueue, after_ticket: int = 0) -> Run | None:
        taken = self._txn.queues.taken[queue.app, queue.name]
        ticket, has_passed_over = max(after_ticket, taken.left_to), False
        while queue.waiting and (found := self._next_in(taken, ticket)):
            ticket, run_id = found
            if run_id in self._damaged and limiter_of(queue.name):
                has_passed_over = True
                continue
            run = self.run(queue.app, run_id)
            if run is not None and (run.queue, run.ticket) == (queue.name, ticket):
                return run
            if after_ticket <= taken.left_to and not has_passed_over:
                taken.left_to = ticket
        if has_passed_over:
            raise NotYet
        return None

    def read_first_waiting(self, queues: Sequence[TakenQueue]) -> None:
        """Load the first run of each of these queues, with fewer queries than `first_waiting` would take."""
        unread = {
            (each.queue.app, each.queue.name): each
            for each in queues
            if each.stored_count and not each.stored_waiting
        }
        found = coordination.first_waiting(self._txn.connection, list(unread))
        for key, first in found.items():
            unread[key].stored_waiting.append(first)
        self.read_runs(run_id for _, run_id in found.values())

    def next_waiting(self, key: QueueKey, count: int) -> Iterator[Run]:
        """Yield up to `count` of the first runs in a queue that the transaction has taken, as far as they are free."""
        if (taken := self._txn.queues.taken.get(key)) is None:
            return
        found: dict[str, int] = {}
        ticket = taken.left_to
        while len(found) <= min(count, taken.queue.waiting) and (following := self._next_in(taken, ticket)):
            ticket, run_id = following
            found[run_id] = ticket

        self.read_runs(found)
        with suppress(NotYet):
            runs = filter(None, (self.run(key[0], run_id) for run_id in found))
            yield from islice(
                (run for run in runs if (run.queue, run.ticket) == (key[1], found[run.id])), count
            )

    def read_runs(self, run_ids: Iterable[str]) -> None:
        """Load with one query the runs that `run` would load one by one."""
        self._txn.loader.load_if_free([run_id for run_id in run_ids if run_id not in self._excluded])

    def _next_in(self, taken: TakenQueue, after_ticket: int) -> tuple[int, str] | None:
        """Return the ticket and the id of the next run that was in the queue, or has joined it, after this ticket."""
        stored, key = taken.stored_waiting, (taken.queue.app, taken.queue.name)
        last_read = stored[-1][0] if stored else 0
        if after_ticket >= last_read and len(stored) < taken.stored_count:
            more = coordination.waiting_after(self._txn.connection, key, after_ticket, _WAITING_PER_READ)
            # The list must have no gap, so it keeps these runs only if they come straight after it.
            if after_ticket == last_read:
                stored += more
            if more:
                return more[0]
        for known in (stored, taken.joined):
            if (index := bisect_right(known, after_ticket, key=itemgetter(0))) < len(known):
                return known[index]
        return None

    def note_queued(self, run: Run) -> None:
        self._txn.queues.note_queued(run)

    def entity(self, key: EntityKey) -> Entity | None:
        txn = self._txn
        if (written := txn.ctx.changes.entities.get(key)) is not None:
            return written
        self.read_entities([key])
        return txn.entities[key]

    def read_entities(self, keys: Iterable[EntityKey]) -> None:
        """Read and lock these rows, so that no purge deletes them and no call's end changes them meanwhile."""
        txn = self._txn
        if wanted := [key for key in keys if key not in txn.entities and key not in txn.ctx.changes.entities]:
            txn.entities |= dict.fromkeys(wanted) | coordination.entities(
                txn.connection, wanted, txn.loader.lock
            )

    def earlier_start(self, app: str, idempotency_key: str) -> EarlierStart | None:
        txn, key = self._txn, (app, idempotency_key)
        txn.read_earlier_starts([key])
        start = txn.earlier_starts[key]
        # If this transaction deletes that run, the key is not free until the commit, so a retry is forced.
        if start is not None and start.run_id in txn.ctx.changes.deleted_runs:
            raise Contended
        return start

    def note_start(self, start: EarlierStart, *, created_run: bool) -> None:
        self._txn.earlier_starts[start.app, start.idempotency_key] = start
        if not created_run:
            self._txn.joined_starts.append(
                (start.run_id, start.idempotency_key, start.app, start.fingerprint)
            )

    def signal_with_id(self, run: Run, name: str, signal_id: str) -> int | None:
        txn, key = self._txn, (run.id, name, signal_id)
        if key in txn.new_signal_ids or not run.signal_count:
            return txn.new_signal_ids.get(key)
        return signal_reads.number_with_id(txn.connection, *key)

    def note_signal(self, run: Run, name: str, signal_id: str) -> None:
        self._txn.new_signal_ids[run.id, name, signal_id] = run.signal_count

    def call_state(self, run_id: str, number: int) -> CallState | None:
        changed = self._txn.ctx.changes.signals.get((run_id, number))
        if changed is not None and changed.call is not None:
            return CallState(changed.call)
        return signal_reads.call_state(self._txn.connection, run_id, number)

    def watches(self, target: Run, numbers: Collection[int] | None) -> Iterator[Watch]:
        txn = self._txn
        stored = coordination.watches(txn.connection, target.id, numbers, _WATCHES_PER_READ)
        changed = dict.fromkeys(stored, True) | txn.ctx.changes.watches.get(target.id, {})
        wanted = None if numbers is None else set(numbers)
        found = [
            each for each, exists in changed.items() if exists and (wanted is None or each.number in wanted)
        ]
        self.read_runs(each.run_id for each in found)
        yield from found
        if numbers is None and len(stored) == _WATCHES_PER_READ:
            raise NotYet

    def check_budget(self) -> None:
        changes = self._txn.ctx.changes
        changes.cost += VISIT_COST
        if changes.cost > self._max_cost:
            raise NotYet

"""The admission queues that one transaction has locked."""

from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass, field

from sqlalchemy import Connection

from perdure_server.core.coordination import admission
from perdure_server.core.decision import DecisionContext
from perdure_server.core.model.admission import AdmissionQueue, QueueKey
from perdure_server.core.model.run import Run
from perdure_server.store import bulk, row_format, tables
from perdure_server.store.queries import coordination


@dataclass(slots=True)
class TakenQueue:
    queue: AdmissionQueue
    # The queue's row when the transaction took it, or None if it had none.
    original: row_format.Row | None
    # The tickets and the ids of the first runs that waited then, as far as they have been read.
    stored_waiting: list[tuple[int, str]] = field(default_factory=list)
    # The runs that have joined the queue in this transaction, with their tickets.
    joined: list[tuple[int, str]] = field(default_factory=list)
    # The runs with tickets up to this one are known to have left.
    left_to: int = 0
    # How many runs waited when the transaction took the queue.
    stored_count: int = 0


class QueueSet:
    def __init__(self, connection: Connection, reserved: Container[Hashable], *, shared: bool) -> None:
        self.taken: dict[QueueKey, TakenQueue] = {}
        # The queues that another server has locked, or that a large operation has reserved.
        self.locked: set[QueueKey] = set()
        # False for a large operation, which reads a database snapshot and checks its queues when it commits.
        self.takes_locks = shared
        self._connection = connection
        self._reserved = reserved

    def take(self, keys: Iterable[QueueKey], *, wait: bool = False) -> None:
        """Load and lock these queues. Each ends up in `taken` or, unless `wait` is given, perhaps in `locked`."""
        wanted = {key for key in keys if key not in self.taken and key not in self.locked}
        self.locked.update(key for key in wanted if key in self._reserved)
        self.take_even_if_reserved(wanted - self.locked, wait=wait)

    def take_even_if_reserved(self, wanted: set[QueueKey], *, wait: bool) -> None:
        if not wanted:
            return
        lock = "FOR UPDATE" + " SKIP LOCKED" * (not wait) if self.takes_locks else ""
        for queue in coordination.queues(self._connection, wanted, lock):
            taken = TakenQueue(queue, row_format.queue_row(queue), stored_count=queue.waiting)
            self.taken[queue.app, queue.name] = taken

        missing = wanted - self.taken.keys()
        if self.takes_locks and not wait:
            self.locked.update(
                (each.app, each.name) for each in coordination.queues(self._connection, missing)
            )
        new = {key: TakenQueue(AdmissionQueue(*key), None) for key in sorted(missing - self.locked)}
        self.taken |= new
        if self.takes_locks:
            # Only a row can be locked. Without one, another server could run a whole call of an entity between this
            # transaction's read of that entity and its commit. If that server has just made the row, this raises.
            rows = [row_format.queue_row(each.queue) for each in new.values()]
            bulk.write(self._connection, bulk.insert(tables.admission_queues, rows))

    def note_queued(self, run: Run) -> None:
        self.taken[run.app, run.queue or ""].joined.append((run.ticket or 0, run.id))

    def writes(self, ctx: DecisionContext) -> list[bulk.Write]:
        changed, emptied = [], []
        for key, taken in self.taken.items():
            queue = taken.queue
            queue.is_due = not queue.is_empty and admission.is_due(queue, ctx)
            if not queue.is_empty:
                if (row := row_format.queue_row(queue)) != taken.original:
                    changed.append(row)
            elif taken.original is not None or self.takes_locks:
                emptied.append(key)
        return [bulk.upsert(tables.admission_queues, changed), bulk.delete(tables.admission_queues, emptied)]

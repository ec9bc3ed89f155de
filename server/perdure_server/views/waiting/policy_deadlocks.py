"""Finds out whether all the runs that have a place under an `open_runs` limit wait for runs that need one too."""

import sqlalchemy as sa

from perdure_server.core.model.admission import AdmissionQueue
from perdure_server.store import bulk, tables
from perdure_server.store.queries import coordination, run_reads
from perdure_server.views.reader import ViewReader

# The most waiting runs that are looked at, from the back of a queue, and the most runs that are found to wait for them.
_MOST_RUNS = 10_000
_run, _watch = tables.runs.c, tables.watches.c

_LAST_WAITING = (
    sa.select(_run.id)
    .where(_run.app == sa.bindparam("app"), _run.queue == sa.bindparam("queue"))
    .order_by(_run.ticket.desc())
    .limit(_MOST_RUNS)
)
_WATCHERS = sa.select(_watch.run_id).where(_watch.target_id.in_(_LAST_WAITING), _watch.number == 0)


def is_deadlocked(reader: ViewReader, queue: AdmissionQueue) -> bool:
    if queue.name not in reader.deadlocked_queues:
        reader.deadlocked_queues[queue.name] = 0 < queue.held <= _blocked_holders(reader, queue)
    return reader.deadlocked_queues[queue.name]


def _blocked_holders(reader: ViewReader, queue: AdmissionQueue) -> int:
    """Count the queue's holders that wait for the end of a run that waits in it, directly or not."""
    connection, count = reader.connection, 0
    seen = found = set(connection.scalars(_WATCHERS, {"app": queue.app, "queue": queue.name}))
    while found and len(seen) < _MOST_RUNS:
        runs = run_reads.runs(connection, found)
        count += sum(run.admission is not None and queue.name in run.admission.slots for run in runs)

        watches = bulk.select(connection, tables.watches, [(run_id, 0) for run_id in found])
        waiters = {run_id for _, _, run_id, _ in watches}
        for run in runs:
            if run.key_queue and run.has_key_slot:
                behind = coordination.waiting_after(connection, (run.app, run.key_queue), 0, _MOST_RUNS)
                waiters.update(run_id for _, run_id in behind)
        found, seen = waiters - seen, seen | waiters
    return count

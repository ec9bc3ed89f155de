"""Counts the runs that wait for their turn, behind a key or behind a policy's limit on open runs.

Every key that has an open run has a queue, and in most of them nobody waits. So these queries don't scan the table of
queues. They step through the index of waiting runs, from one queue's name to the next.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import sqlalchemy as sa

from perdure_server.core.model.admission import OF_KEY, limiter_of, queue_of_limiter
from perdure_server.core.policies.rules import limiters_of, split_limiter
from perdure_server.store import tables
from perdure_server.store.queries import run_reads
from perdure_server.views.reader import ViewReader

# The most queues of keys, and the most queues of policies, that are counted.
_MOST_QUEUES = 10_000
_FIRST_SHOWN = 3
_run, _queue = tables.runs.c, tables.admission_queues.c

# The names of all the queues of keys sort before those of policies. These are exclusive bounds on each range.
_POLICIES_BEGIN = queue_of_limiter("")
_RANGES = {"key": (OF_KEY, _POLICIES_BEGIN), "policy": (_POLICIES_BEGIN, "~")}


def _queues_query() -> sa.Select[*tuple[Any, ...]]:
    of_app = _run.app == sa.bindparam("app")

    def next_name(after: Any) -> sa.ScalarSelect[Any]:
        names = sa.select(_run.queue).where(of_app, _run.queue > after, _run.queue < sa.bindparam("end"))
        return names.order_by(_run.queue).limit(1).correlate_except(tables.runs).scalar_subquery()

    number = sa.literal_column("1", sa.Integer).label("number")
    steps = sa.select(next_name(sa.bindparam("begin")).label("name"), number).cte("steps", recursive=True)
    steps = steps.union_all(
        sa.select(next_name(steps.c.name), steps.c.number + 1).where(
            steps.c.name.is_not(None), steps.c.number < _MOST_QUEUES
        )
    )

    waiting = sa.select(_queue.waiting).where(_queue.app == sa.bindparam("app"), _queue.name == steps.c.name)
    first = sa.select(_run.id).where(of_app, _run.queue == steps.c.name).order_by(_run.ticket).limit(1)
    return sa.select(steps.c.name, waiting.scalar_subquery(), first.scalar_subquery()).where(
        steps.c.name.is_not(None)
    )


_QUEUES = _queues_query()


class WaitingRuns(NamedTuple):
    """The runs that wait behind the keys of one pipeline, workflow or entity, or behind one policy."""

    # This is "key" or "policy", and `name` is that of the runs or of the policy. None stands for all further names.
    behind: str
    name: str | None
    total: int
    # The most runs that wait for one key, or for one value of the policy's label.
    longest_queue: int
    # Of the runs that are first in a queue, this is how long ago the one that was started first became due.
    oldest_seconds: float


class _Queue(NamedTuple):
    waiting: int
    first_id: str


def waiting_runs(reader: ViewReader, most_names: int) -> list[WaitingRuns]:
    """Return an entry for each of the `most_names` names of each kind with the most runs, and one for the rest."""
    return [each for behind in _RANGES for each in _waiting_behind(reader, behind, most_names)]


def _waiting_behind(reader: ViewReader, behind: str, most_names: int) -> Iterator[WaitingRuns]:
    begin, end = _RANGES[behind]
    by_name: dict[str, list[_Queue]] = defaultdict(list)
    for queue_name, waiting, first_id in reader.connection.execute(
        _QUEUES, {"app": reader.app, "begin": begin, "end": end}
    ):
        by_name[_owner_of(queue_name)].append(_Queue(waiting or 0, first_id))

    names = sorted(by_name, key=lambda name: -sum(queue.waiting for queue in by_name[name]))
    groups: dict[str | None, list[_Queue]] = {name: by_name[name] for name in names[:most_names]}
    if others := names[most_names:]:
        groups[None] = [queue for name in others for queue in by_name[name]]

    # An id begins with its run's start time, so the lowest id is that of the oldest run.
    oldest = {name: min(queue.first_id for queue in queues) for name, queues in groups.items()}
    due_at = {run.id: run.starts_at for run in run_reads.runs(reader.connection, oldest.values())}
    for name, queues in groups.items():
        lengths = [queue.waiting for queue in queues]
        yield WaitingRuns(behind, name, sum(lengths), max(lengths), max(reader.now - due_at[oldest[name]], 0))


def _owner_of(queue_name: str) -> str:
    """Return the name of a queue's policy or, for the queue of a key, the name of its runs."""
    limiter = limiter_of(queue_name)
    return queue_name.split("\n")[1] if limiter is None else split_limiter(limiter)[0]


def first_of_policies(reader: ViewReader, policy_names: list[str]) -> dict[str, list[str]]:
    """Return the ids of a few runs that each policy holds back, from the front of its first queues."""
    query = sa.select(_run.id).where(_run.app == reader.app).order_by(_run.queue, _run.ticket)
    found = {}
    for name in policy_names:
        first, end = map(queue_of_limiter, limiters_of(name))
        of_policy = query.where(_run.queue >= first, _run.queue < end).limit(_FIRST_SHOWN)
        found[name] = list(reader.connection.scalars(of_policy))
    return found

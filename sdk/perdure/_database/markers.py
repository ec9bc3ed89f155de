"""The queries on markers. A stage's marker commits with its writes, and so proves that they have been made."""

import hashlib
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from perdure._database.tables import fences, markers
from perdure.v1.worker_service_pb2 import Task

# The server is asked about a marker after the shortest time, and then whenever the marker's age has doubled.
_SHORTEST_CHECK_SECONDS = 60
_LONGEST_CHECK_SECONDS = 86_400

_column = markers.c
_INSERT = sa.insert(markers)
_UPDATE = sa.update(markers).where(
    _column.idempotency_key == sa.bindparam("of_key"), _column.execution_id == sa.bindparam("of_execution")
)
_FENCE = sa.select(fences.c.leased_before).where(fences.c.owner == sa.bindparam("owner"))


class Committed(NamedTuple):
    """The marker that an earlier attempt left."""

    execution_id: str
    resets: int
    poll_count: int
    input_digest: str
    outcome: bytes | None

    def covers(self, task: Task) -> bool:
        """Return whether the task repeats this transaction.

        Two things make a new one under the same idempotency key: a poll's next fetch, and a rerun with another input.
        """
        is_later = (task.resets, task.poll_count) > (self.resets, self.poll_count)
        return not is_later or (task.poll_count, _input_digest(task)) == (self.poll_count, self.input_digest)


class Due(NamedTuple):
    """A marker about which the server is to be asked."""

    idempotency_key: str
    run_id: str
    execution_id: str
    leased_at: float
    keep_seconds: float
    spent_at: float | None


def insert(connection: sa.Connection, task: Task, owner: str, keep_seconds: float) -> None:
    """Wait for any transaction that is inserting the same marker, and raise `IntegrityError` if there is one."""
    identity = {"idempotency_key": task.idempotency_key, "owner": owner, "run_id": task.run_id}
    connection.execute(_INSERT, identity | _attempt_columns(task, keep_seconds))


def find(connection: sa.Connection, task: Task) -> Committed | None:
    query = sa.select(*(_column[name] for name in Committed._fields))
    row = connection.execute(query.where(_column.idempotency_key == task.idempotency_key)).first()
    return None if row is None else Committed(*row)


def replace(connection: sa.Connection, earlier: Committed, task: Task, keep_seconds: float) -> bool:
    """Make the earlier marker this task's. Return False if another attempt has changed it first."""
    which = {"of_key": task.idempotency_key, "of_execution": earlier.execution_id}
    return connection.execute(_UPDATE, which | _attempt_columns(task, keep_seconds)).rowcount == 1


def store_outcome(connection: sa.Connection, task: Task, outcome: bytes) -> bool:
    """Return False if the task's marker is gone, which shows that its transaction was rolled back."""
    values = {"of_key": task.idempotency_key, "of_execution": task.execution_id, "outcome": outcome}
    return connection.execute(_UPDATE, values).rowcount == 1


def is_fenced(connection: sa.Connection, task: Task, owner: str) -> bool:
    """Return whether the task is so old that a marker of its stage may have been deleted since it was leased."""
    fence = connection.scalar(_FENCE, {"owner": owner})
    return fence is not None and task.leased_at < fence


def due(connection: sa.Connection, owner: str, now: float, limit: int) -> list[Due]:
    query = sa.select(*(_column[name] for name in Due._fields)).order_by(_column.check_at).limit(limit)
    with connection.begin():
        fence = connection.scalar(_FENCE, {"owner": owner})
        rows = connection.execute(query.where(_column.owner == owner, _column.check_at <= now)).all()

    # A fence is in the future only if the server's clock has been set back. It would then stop every attempt.
    if fence is not None and fence > now:
        with connection.begin():
            connection.execute(sa.update(fences).where(fences.c.owner == owner).values(leased_before=now))
    return [Due(*row) for row in rows]


def settle(
    connection: sa.Connection, owner: str, now: float, asked: Sequence[Due], spent: Collection[str]
) -> None:
    """Delete the markers that have been spent for their time to keep, and set when to ask about the others."""
    expired, changes, fence = [], [], 0.0
    for each in sorted(asked):
        which = {"of_key": each.idempotency_key, "of_execution": each.execution_id}
        spent_at = now if each.spent_at is None else each.spent_at
        if each.idempotency_key not in spent:
            wait = min(max(now - each.leased_at, _first_wait(each.keep_seconds)), _LONGEST_CHECK_SECONDS)
            changes.append(which | {"spent_at": None, "check_at": now + wait})
        elif now < spent_at + each.keep_seconds:
            changes.append(which | {"spent_at": spent_at, "check_at": spent_at + each.keep_seconds})
        else:
            expired.append(which)
            # Every attempt that had this key was leased before it was spent. The rest is a margin for clock skew.
            fence = max(fence, spent_at + each.keep_seconds / 2)

    if expired:
        _raise_fence(connection, owner, fence)
    with connection.begin():
        if expired:
            assert _UPDATE.whereclause is not None
            connection.execute(sa.delete(markers).where(_UPDATE.whereclause), expired)
        if changes:
            connection.execute(_UPDATE, changes)


def _raise_fence(connection: sa.Connection, owner: str, fence: float) -> None:
    """Commit the fence before the deletions, so that an attempt which finds no marker is sure to see it."""
    lower = sa.update(fences).where(fences.c.owner == owner, fences.c.leased_before < fence)
    with connection.begin():
        is_raised = connection.execute(lower.values(leased_before=fence)).rowcount
        if not is_raised and (connection.scalar(_FENCE, {"owner": owner}) or 0) < fence:
            connection.execute(sa.insert(fences).values(owner=owner, leased_before=fence))


def _attempt_columns(task: Task, keep_seconds: float) -> dict[str, Any]:
    return {
        "execution_id": task.execution_id,
        "leased_at": task.leased_at,
        "resets": task.resets,
        "poll_count": task.poll_count,
        "input_digest": _input_digest(task),
        "outcome": None,
        "keep_seconds": keep_seconds,
        "spent_at": None,
        "check_at": task.leased_at + _first_wait(keep_seconds),
    }


def _first_wait(keep_seconds: float) -> float:
    return min(keep_seconds, _SHORTEST_CHECK_SECONDS)


def _input_digest(task: Task) -> str:
    return hashlib.sha256(task.input_json.encode()).hexdigest()

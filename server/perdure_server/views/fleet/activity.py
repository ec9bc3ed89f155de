"""Counts the runs that completed, failed or were cancelled in each bucket of time, for the front page's chart."""

from functools import cache
from typing import Any, NamedTuple

import sqlalchemy as sa

from perdure._shared.enums import RunStatus
from perdure_server.store import tables
from perdure_server.views.reader import ViewReader

_OUTCOMES = (RunStatus.COMPLETED, RunStatus.FAILED, RunStatus.CANCELLED)


class TimeBuckets(NamedTuple):
    """A `number` of consecutive periods, each `seconds` long. The last period contains the present."""

    number: int
    seconds: int


class BucketCounts(NamedTuple):
    start: float
    completed: int
    failed: int
    cancelled: int


def activity(reader: ViewReader, buckets: TimeBuckets) -> list[BucketCounts]:
    """Return the counts for each bucket, oldest first."""
    first = (reader.now // buckets.seconds - buckets.number + 1) * buckets.seconds
    edges = {f"edge{index}": first + index * buckets.seconds for index in range(buckets.number + 1)}
    found = reader.connection.execute(_counts_query(buckets.number), {"app": reader.app, **edges})
    return sorted(BucketCounts._make([edges[f"edge{row[0]}"], *row[1:]]) for row in found.all())


@cache
def _counts_query(buckets: int) -> sa.CompoundSelect[Any]:
    """Build one SELECT for each bucket. A GROUP BY would sort all the rows, and take four times as long."""
    run = tables.runs.c
    counts = [sa.func.count().filter(run.status == sa.literal_column(f"'{each}'")) for each in _OUTCOMES]
    # The concatenation keeps SQLite from choosing an index that begins with `app` over the index on `ended_at`.
    of_app = run.app.concat("") == sa.bindparam("app")

    return sa.union_all(
        *(
            sa.select(sa.literal_column(str(index)), *counts).where(
                run.ended_at >= sa.bindparam(f"edge{index}"),
                run.ended_at < sa.bindparam(f"edge{index + 1}"),
                of_app,
            )
            for index in range(buckets)
        )
    )

"""Serves ListRuns: the runs that match some filters, newest first.

A page scans a bounded number of rows, however many runs are stored. With several filters, the most selective
one drives the scan through its index, and the others are checked on each row. If the scan reaches its limit,
the page is short or empty, and its token says where to continue.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import sqlalchemy as sa
from google.protobuf.timestamp_pb2 import Timestamp

from perdure._shared import validation
from perdure._shared.enums import RunStatus
from perdure._shared.errors import InvalidRequest
from perdure.v1 import run_pb2
from perdure.v1 import run_service_pb2 as wire
from perdure_server.core.ids import Ids
from perdure_server.core.model.run import Run
from perdure_server.core.runs.causes import REJECTION
from perdure_server.masking.masker import Masker
from perdure_server.store import tables
from perdure_server.store.errors import Damaged
from perdure_server.store.queries import run_reads
from perdure_server.views import stage_rows
from perdure_server.views.reader import ViewReader
from perdure_server.views.replies import fitting, page_size
from perdure_server.views.runs import run_views

_DEFAULT_PAGE = 100
_LARGEST_PAGE = 1_000
_MOST_RUNS_SCANNED = 5_000
_MOST_STAGES_SCANNED = 500_000
_RUNS_PER_READ = 100
_CAUSES = ("failed_step", "failed_type", "failed_place")
_AFTER_EVERY_ID = "~"
# The latest time that a run id can encode, in about the year 4250.
_LATEST_SECONDS = 7e10

SqlCondition = sa.ColumnElement[bool]


class _IdRange(NamedTuple):
    """The run ids to search among. An id begins with its run's start time, so this is also a range of time."""

    first: str
    before: str

    def contains(self, run_id: sa.ColumnElement[str]) -> SqlCondition:
        return sa.and_(run_id >= self.first, run_id < self.before)


class _Filter(NamedTuple):
    """One condition on runs."""

    # The column that has the run id, in the table that the filter reads.
    id: sa.ColumnElement[str]
    # A run matches if it meets any of these conditions. Each is usually one range of an index, for one run status.
    index_ranges: Sequence[SqlCondition]
    # Whether an index returns each range in order of id. Only then can this filter drive a scan, which means
    # supplying the candidate runs that the other filters check.
    can_drive: bool = True

    def newest(self, id_range: _IdRange, count: int) -> sa.Subquery:
        parts = (
            sa.select(self.id.label("id"))
            .where(each, id_range.contains(self.id))
            .order_by(self.id.desc())
            .limit(count)
            for each in self.index_ranges
        )
        return sa.union_all(*(sa.select(part.subquery()) for part in parts)).subquery()

    def holds_for(self, run_id: sa.ColumnElement[str]) -> sa.Exists:
        return sa.exists().where(sa.or_(*self.index_ranges), self.id == run_id)


def list_runs(reader: ViewReader, request: wire.ListRunsRequest) -> wire.ListRunsResponse:
    size = page_size(request.page_size, default=_DEFAULT_PAGE, largest=_LARGEST_PAGE)
    ids, resume_before = _matching_as_shown(reader, request, _id_range(request), size + 1)

    response = wire.ListRunsResponse(runs=fitting(_summaries(reader, ids[:size])))
    response.next_page_token = response.runs[-1].id if len(response.runs) < len(ids) else resume_before
    return response


def _summaries(reader: ViewReader, ids: list[str]) -> Iterator[run_pb2.RunSummary]:
    """Yield the runs' summaries, but stop early once `_MOST_STAGES_SCANNED` stages have been scanned.

    The summary of an open run scans its stages, to find what the run is waiting on.
    """
    scanned = 0
    for run in _runs(reader, ids):
        yield run_views.summary(reader, run)
        scanned += 0 if run.status.is_terminal else run.stage_count
        if scanned >= _MOST_STAGES_SCANNED:
            return


def _runs(reader: ViewReader, ids: list[str]) -> Iterator[Run]:
    """Yield the runs in the order of `ids`. A run's labels can be large, so few runs are read at a time."""
    for start in range(0, len(ids), _RUNS_PER_READ):
        some = ids[start : start + _RUNS_PER_READ]
        found = {run.id: run for run in reader.runs(some)}
        yield from (found[run_id] for run_id in some)


def matching_versions(
    reader: ViewReader, request: wire.ListRunsRequest, *, with_rejected: bool = True
) -> dict[str, int]:
    """Return the version of each of the newest `page_size` matching runs, by id, with no limit on the scan."""
    id_range, found = _id_range(request), dict[str, int]()
    while id_range.before and (count := request.page_size - len(found)):
        ids, resume_before = _matching_as_shown(reader, request, id_range, count)
        found |= {
            run.id: run.version for run in _runs(reader, ids) if with_rejected or run.failed_type != REJECTION
        }
        id_range = id_range._replace(before=ids[-1] if len(ids) == count else resume_before)
    return found


def _matching_as_shown(
    reader: ViewReader, request: wire.ListRunsRequest, id_range: _IdRange, count: int
) -> tuple[list[str], str]:
    """Like `_matching`, but a part of an idempotency key must also be in that key as it is shown.

    Otherwise a secret that is masked in the key could be found out letter by letter.
    """
    filters, part = _filters(reader, request), request.idempotency_key_part.lower()
    if not part:
        return _matching(reader, filters, id_range, count)

    def shows_part(run: Run) -> bool:
        with suppress(Damaged):
            return part in Masker.of_run(reader.connection, run.id).text(run.idempotency_key or "").lower()
        return False

    ids, resume_before = _matching(reader, filters, id_range, _MOST_RUNS_SCANNED * len(RunStatus))
    return [run.id for run in islice(filter(shows_part, _runs(reader, ids)), count)], resume_before


def _matching(
    reader: ViewReader, filters: list[_Filter], id_range: _IdRange, count: int
) -> tuple[list[str], str]:
    """Return up to `count` matching ids, newest first, and the oldest id that the scan was allowed to reach.

    The search continues with the ids below that one. It is "" if the scan could reach the end of the range.
    """
    if len(filters) == 1:
        newest = filters[0].newest(id_range, count)
        return list(
            reader.connection.scalars(sa.select(newest).order_by(newest.c.id.desc()).limit(count))
        ), ""

    # Scan by the most selective filter. Given the same number of rows, that is the filter whose scan gets furthest
    # back in time.
    scan_limits = [
        _scan_limit(reader, each, id_range) if each.can_drive else _AFTER_EVERY_ID for each in filters
    ]
    scan_limit = min(scan_limits)
    driver = filters[scan_limits.index(scan_limit)]

    newest = driver.newest(id_range, _MOST_RUNS_SCANNED)
    others = [each.holds_for(newest.c.id) for each in filters if each is not driver]
    query = sa.select(newest).where(newest.c.id >= scan_limit, *others).order_by(newest.c.id.desc())
    return list(reader.connection.scalars(query.limit(count))), scan_limit


def _scan_limit(reader: ViewReader, by: _Filter, id_range: _IdRange) -> str:
    """Return the id at which a scan by this filter must stop, or "" if the scan can reach the end.

    The scan stops as soon as one of the filter's ranges has given `_MOST_RUNS_SCANNED` rows.
    """
    scan_limits = (
        sa.select(by.id)
        .where(each, id_range.contains(by.id))
        .order_by(by.id.desc())
        .offset(_MOST_RUNS_SCANNED - 1)
        .limit(1)
        for each in by.index_ranges
    )
    found = reader.connection.execute(sa.select(*(each.scalar_subquery() for each in scan_limits))).one()
    return max(each or "" for each in found)


def _id_range(request: wire.ListRunsRequest) -> _IdRange:
    if not re.fullmatch("([0-9a-f]{26})?", request.page_token):
        raise InvalidRequest(validation.BAD_PAGE_TOKEN)
    validation.check_text(request.id_prefix, "id_prefix")

    first, before = (
        request.id_prefix,
        min(request.id_prefix + _AFTER_EVERY_ID, request.page_token or _AFTER_EVERY_ID),
    )
    if request.HasField("created_after"):
        first = max(first, _first_id_at(request.created_after))
    if request.HasField("created_before"):
        before = min(before, _first_id_at(request.created_before))
    return _IdRange(first, before)


def _first_id_at(time: Timestamp) -> str:
    return Ids.first_at(min(max(time.seconds + time.nanos / 1e9, 0), _LATEST_SECONDS))


def _filters(reader: ViewReader, request: wire.ListRunsRequest) -> list[_Filter]:
    for field in (
        "idempotency_key",
        "idempotency_key_part",
        "name",
        "key",
        "schedule",
        "failed_handler",
        "failed_code",
        *_CAUSES,
    ):
        validation.check_text(getattr(request, field), field)
    validation.check_labels(request.labels)
    statuses = sorted({_status_name(status) for status in request.statuses} or map(str, RunStatus))

    filters = [*_by_columns(reader, request, statuses), *_by_labels(reader, request, statuses)]
    if not any(each.can_drive for each in filters):
        filters.append(_runs_filter(reader, lambda run: [run.status == status for status in statuses]))
    return filters


def _by_columns(reader: ViewReader, request: wire.ListRunsRequest, statuses: list[str]) -> list[_Filter]:
    def by_status(field: str) -> _Filter:
        wanted = getattr(request, field)
        return _runs_filter(
            reader, lambda run: [(run[field] == wanted) & (run.status == each) for each in statuses]
        )

    def by_key(run: Any) -> list[SqlCondition]:
        # The start with this key may have used an existing run, whose own row then has another key or none.
        key = (reader.app, request.idempotency_key)
        start = run_reads.earlier_starts(reader.connection, [key]).get(key)
        return [(run.id == (start.run_id if start else "")) & run.status.in_(statuses)]

    def by_key_part(run: Any) -> list[SqlCondition]:
        return [run.idempotency_key.icontains(request.idempotency_key_part, autoescape=True)]

    def by_failure(run: Any) -> list[SqlCondition]:
        handler = run.failed_handler == request.failed_handler if has_handler else sa.true()
        code = run.failed_code == request.failed_code if request.failed_code else run.failed_code.is_not(None)
        # A run that failed in the first release has none of these, and is found by empty ones.
        same_cause = (sa.func.coalesce(run[each], "") == getattr(request, each) for each in causes)
        return [sa.and_(handler, code, *same_cause) if RunStatus.FAILED in statuses else sa.false()]

    has_handler = request.HasField("failed_handler")
    causes = list(filter(request.HasField, _CAUSES))
    filters = [by_status(field) for field in ("name", "schedule", "key") if getattr(request, field)]
    if request.idempotency_key:
        filters.append(_runs_filter(reader, by_key))
    if request.idempotency_key_part:
        filters.append(_runs_filter(reader, by_key_part, can_drive=False))
    if request.stalled:
        stalled = stage_rows.stalled_runs(reader)
        filters.append(_runs_filter(reader, lambda run: [run.id.in_(stalled) & run.status.in_(statuses)]))
    if has_handler or request.failed_code or causes:
        filters.append(_runs_filter(reader, by_failure, can_drive=has_handler and bool(request.failed_code)))
    return filters


def _by_labels(reader: ViewReader, request: wire.ListRunsRequest, statuses: list[str]) -> list[_Filter]:
    filters = []
    for key, value in sorted(request.labels.items()):
        label = tables.labels.alias().c
        match = sa.and_(label.app == reader.app, label.key == key, label.value == value)
        filters.append(_Filter(label.owner_id, [match & (label.kind == status) for status in statuses]))
    return filters


def _runs_filter(
    reader: ViewReader, index_ranges: Callable[[Any], list[SqlCondition]], *, can_drive: bool = True
) -> _Filter:
    run = tables.runs.alias().c
    return _Filter(run.id, [(run.app == reader.app) & each for each in index_ranges(run)], can_drive)


def _status_name(status: int) -> str:
    if not status or status not in run_pb2.RunStatus.values():
        raise InvalidRequest(f"statuses: {status} is not a run status")
    return run_pb2.RunStatus.Name(status).removeprefix("RUN_STATUS_")

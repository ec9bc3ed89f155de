"""Lists of runs, newest first. A page looks at a bounded number of rows, however many are stored."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from perdure import _limits as limits
from perdure._enums import RunStatus
from perdure._errors import InvalidRequest
from perdure.v1 import run_pb2
from perdure.v1 import run_service_pb2 as wire
from perdure_server.store import reads, tables
from perdure_server.views import runs
from perdure_server.views.common import Look, fitting

_DEFAULT_PAGE = 100
_LARGEST_PAGE = 1_000
_MOST_LOOKED_AT = 5_000


class _Filter(NamedTuple):
    """A condition that an index answers in order of id, as one range for each status."""

    id: sa.ColumnElement[str]
    ranges: Sequence[sa.ColumnElement[bool]]

    def newest(self, before: str, count: int) -> sa.Subquery:
        parts = (
            sa.select(self.id.label("id")).where(each, self.id < before).order_by(self.id.desc()).limit(count)
            for each in self.ranges
        )
        return sa.union_all(*(sa.select(part.subquery()) for part in parts)).subquery()

    def holds_for(self, run_id: sa.ColumnElement[str]) -> sa.Exists:
        return sa.exists().where(sa.or_(*self.ranges), self.id == run_id)


def list_runs(look: Look, request: wire.ListRunsRequest) -> wire.ListRunsResponse:
    if not re.fullmatch("([0-9a-f]{26})?", request.page_token):
        raise InvalidRequest("page_token must be empty, or come from the previous page")

    size = min(request.page_size, _LARGEST_PAGE) if request.page_size > 0 else _DEFAULT_PAGE
    ids, looked_as_far_as = _matching(look, _filters(look, request), request.page_token or "~", size + 1)

    found = sorted(reads.runs(look.connection, ids[:size]), key=lambda run: run.id, reverse=True)
    response = wire.ListRunsResponse(runs=fitting(runs.summary(look, run) for run in found))
    response.next_page_token = response.runs[-1].id if len(response.runs) < len(ids) else looked_as_far_as
    return response


def _matching(look: Look, filters: list[_Filter], before: str, count: int) -> tuple[list[str], str]:
    """The first ids, and where to go on from if the search was cut short."""
    if len(filters) == 1:
        newest = filters[0].newest(before, count)
        return list(look.connection.scalars(sa.select(newest).order_by(newest.c.id.desc()).limit(count))), ""

    # The filter whose rows reach furthest back is the rarest, so it leads.
    reaches = [_reach(look, each, before) for each in filters]
    reach = min(reaches)
    leader = filters[reaches.index(reach)]

    newest = leader.newest(before, _MOST_LOOKED_AT)
    others = [each.holds_for(newest.c.id) for each in filters if each is not leader]
    query = sa.select(newest).where(newest.c.id >= reach, *others).order_by(newest.c.id.desc())
    return list(look.connection.scalars(query.limit(count))), reach


def _reach(look: Look, by: _Filter, before: str) -> str:
    """The id at which one of its ranges has given as many rows as may be looked at. Empty if none has that many."""
    reaches = (
        sa.select(by.id)
        .where(each, by.id < before)
        .order_by(by.id.desc())
        .offset(_MOST_LOOKED_AT - 1)
        .limit(1)
        for each in by.ranges
    )
    found = look.connection.execute(sa.select(*(each.scalar_subquery() for each in reaches))).one()
    return max(each or "" for each in found)


def _filters(look: Look, request: wire.ListRunsRequest) -> list[_Filter]:
    statuses = sorted({_status_name(status) for status in request.statuses} or map(str, RunStatus))
    filters = []

    for field in ("idempotency_key", "name", "schedule"):
        if wanted := getattr(request, field):
            limits.check_text(wanted, field)
            filters.append(_among_runs(look, statuses, field, wanted))
    if not filters and not request.labels:
        filters.append(_among_runs(look, statuses))

    limits.check_labels(request.labels)
    for key, value in sorted(request.labels.items()):
        label = tables.labels.alias().c
        match = sa.and_(label.app == look.app, label.key == key, label.value == value)
        filters.append(_Filter(label.owner_id, [match & (label.kind == status) for status in statuses]))
    return filters


def _among_runs(look: Look, statuses: Sequence[str], field: str = "", wanted: Any = None) -> _Filter:
    run = tables.runs.alias().c
    match = sa.and_(run.app == look.app, *([run[field] == wanted] if field else []))
    if field == "idempotency_key":
        return _Filter(run.id, [match & run.status.in_(statuses)])
    return _Filter(run.id, [match & (run.status == status) for status in statuses])


def _status_name(status: int) -> str:
    if not status or status not in run_pb2.RunStatus.values():
        raise InvalidRequest(f"statuses: {status} is not a run status")
    return run_pb2.RunStatus.Name(status).removeprefix("RUN_STATUS_")

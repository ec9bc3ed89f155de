"""Views of log lines."""

import json
from typing import Any

import sqlalchemy as sa

from perdure import _limits as limits
from perdure._errors import InvalidRequest, NotFound
from perdure.v1 import log_service_pb2 as wire
from perdure_server.store import tables
from perdure_server.views.common import Look, fitting, timestamp
from perdure_server.views.log_marks import Mark
from perdure_server.views.masking import Masker

_LARGEST_PAGE = 1_000
_log, _stage = tables.logs.c, tables.stages.c


def list_logs(look: Look, request: wire.ListLogsRequest) -> wire.ListLogsResponse:
    if request.run_id and request.labels:
        raise InvalidRequest("labels select among the lines outside runs: leave out run_id, or labels")
    if request.stage and not request.run_id:
        raise InvalidRequest("stage needs a run_id")

    run = look.run(request.run_id) if request.run_id else None
    run_id = run.id if run else ""
    stage_name = sa.select(_stage.name).where(_stage.run_id == _log.run_id, _stage.position == _log.position)
    query: sa.Select[Any] = sa.select(tables.logs, stage_name.scalar_subquery().label("stage"))
    query = query.where(_log.app == look.app, _log.run_id == run_id, _log.level >= request.level)

    if request.stage:
        query = query.where(_log.position.in_(_positions_of(look, run_id, request.stage)))
    query, line_id = _with_labels(query, look.app, dict(request.labels))
    if request.after_mark:
        query = query.where(Mark.parse(request.after_mark, "after_mark").lacks(look, line_id))
    if request.until_mark:
        query = query.where(~Mark.parse(request.until_mark, "until_mark").lacks(look, line_id))

    size = min(request.page_size, _LARGEST_PAGE) if request.page_size > 0 else _LARGEST_PAGE
    lines = look.connection.execute(_from_token(query, line_id, request).limit(size + 1)).all()

    masker = Masker.of_run(look.connection, run_id)
    response = wire.ListLogsResponse(
        entries=fitting(_entry(line, masker) for line in lines[:size]),
        mark=str(Mark.present(look, run_id)),
        run_ended=run is not None and run.status.is_terminal,
    )
    if len(response.entries) < len(lines):
        response.next_page_token = lines[len(response.entries) - 1].id
    return response


def _from_token(
    query: sa.Select[Any], line_id: sa.ColumnElement[str], request: wire.ListLogsRequest
) -> sa.Select[Any]:
    limits.check_text(request.page_token, "page_token")
    if request.newest_first:
        return query.where(line_id < (request.page_token or "~")).order_by(line_id.desc())
    return query.where(line_id > request.page_token).order_by(line_id)


def _with_labels(
    query: sa.Select[Any], app: str, labels: dict[str, str]
) -> tuple[sa.Select[Any], sa.ColumnElement[str]]:
    """Narrow `query` to lines that have all of `labels`. Also return the id column to page and order by.

    That is the first label's, so that its index drives the query and a page costs no more than its rows.
    """
    limits.check_labels(labels)
    order_by: sa.ColumnElement[str] = _log.id
    for index, (key, value) in enumerate(sorted(labels.items())):
        label = tables.labels.alias().c
        match = (label.app == app, label.kind == "log", label.key == key, label.value == value)
        if index == 0:
            query, order_by = query.where(*match, label.owner_id == _log.id), label.owner_id
        else:
            query = query.where(sa.exists().where(*match, label.owner_id == _log.id))
    return query, order_by


def _positions_of(look: Look, run_id: str, name: str) -> list[int]:
    """A name has several if a rerun removed its stage and it was appended again."""
    limits.check_text(name, "stage")
    query = sa.select(_stage.position).where(_stage.run_id == run_id, _stage.name == name)
    positions = list(look.connection.scalars(query))
    if not positions:
        raise NotFound(f"run {run_id} has no stage {name!r}")
    return positions


def _entry(line: Any, masker: Masker) -> wire.LogEntry:
    return wire.LogEntry(
        time=timestamp(line.time),
        level=line.level,
        message=masker.text(line.message.decode()),
        labels=masker.labels(json.loads(line.labels).items()),
        run_id=line.run_id,
        stage=line.stage or "",
        attempt=line.attempt,
    )

"""Serves ListLogs: the log lines of a run, or the application's own lines."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from perdure._shared import validation
from perdure._shared.errors import InvalidRequest, NotFound
from perdure.v1 import log_service_pb2 as wire
from perdure_server.core.model.run import Run
from perdure_server.masking.masker import Masker
from perdure_server.store import tables
from perdure_server.store.errors import Damaged
from perdure_server.store.row_format import Row
from perdure_server.views import stage_rows
from perdure_server.views.batches import WideTable
from perdure_server.views.logs.log_cursor import LogCursor
from perdure_server.views.reader import ViewReader
from perdure_server.views.replies import fitting, page_size, timestamp

_LARGEST_PAGE = 1_000
_log, _stage = tables.logs.c, tables.stages.c
_LINES = WideTable(tables.logs, "labels", "message")


def list_logs(reader: ViewReader, request: wire.ListLogsRequest) -> wire.ListLogsResponse:
    if request.run_id and request.labels:
        raise InvalidRequest("labels select among the lines outside runs: leave out run_id, or labels")
    if request.stage and not request.run_id:
        raise InvalidRequest("stage needs a run_id")

    run = reader.run(request.run_id) if request.run_id else None
    run_id = run.id if run else ""
    query = _LINES.query.where(_log.app == reader.app, _log.run_id == run_id, _log.level >= request.level)

    if request.stage:
        query = query.where(_log.position.in_(_positions_of(reader, run_id, request.stage)))
    query, line_id = _with_labels(query, reader.app, dict(request.labels))
    # Given two lower bounds, SQLite seeks to the one that is written first. The page token is the tighter
    # bound, so its condition must come before that of the mark.
    query = _from_token(query, line_id, request)
    if request.after_mark:
        query = query.where(LogCursor.parse(request.after_mark, "after_mark").stored_later(reader, line_id))
    if request.until_mark:
        query = query.where(~LogCursor.parse(request.until_mark, "until_mark").stored_later(reader, line_id))

    size = page_size(request.page_size, default=_LARGEST_PAGE, largest=_LARGEST_PAGE)
    lines = reader.connection.execute(query.limit(size + 1)).all()

    masker = Masker.of_run(reader.connection, run_id)
    response = wire.ListLogsResponse(
        entries=fitting(_entries(reader, run, lines[:size], masker)),
        mark=str(LogCursor.current(reader, run_id)),
        run_ended=run is not None and run.status.is_terminal,
    )
    if len(response.entries) < len(lines):
        response.next_page_token = lines[len(response.entries) - 1].id
    return response


def _from_token(
    query: sa.Select[Any], line_id: sa.ColumnElement[str], request: wire.ListLogsRequest
) -> sa.Select[Any]:
    validation.check_text(request.page_token, "page_token")
    if token := request.page_token:
        query = query.where(line_id < token if request.newest_first else line_id > token)
    return query.order_by(line_id.desc() if request.newest_first else line_id)


def _with_labels(
    query: sa.Select[Any], app: str, labels: dict[str, str]
) -> tuple[sa.Select[Any], sa.ColumnElement[str]]:
    """Narrow `query` to lines that have all of `labels`. Also return the id column to page and order by.

    With labels, that column is in the first label's row, so that the label index drives the query and a page
    reads only matching rows.
    """
    validation.check_labels(labels)
    order_by: sa.ColumnElement[str] = _log.id
    for index, (key, value) in enumerate(sorted(labels.items())):
        label = tables.labels.alias().c
        match = (label.app == app, label.kind == "log", label.key == key, label.value == value)
        if index == 0:
            query, order_by = query.where(*match, label.owner_id == _log.id), label.owner_id
        else:
            query = query.where(sa.exists().where(*match, label.owner_id == _log.id))
    return query, order_by


def _positions_of(reader: ViewReader, run_id: str, name: str) -> list[int]:
    """Return the positions of the stages with this name.

    There are several if a rerun removed the stage and it was then appended again.
    """
    validation.check_text(name, "stage")
    query = sa.select(_stage.position).where(_stage.run_id == run_id, _stage.name == name)
    positions = list(reader.connection.scalars(query))
    if not positions:
        raise NotFound(f"run {run_id} has no stage {name!r}")
    return positions


def _entries(
    reader: ViewReader, run: Run | None, lines: Sequence[Any], masker: Masker
) -> Iterator[wire.LogEntry]:
    names = stage_rows.names(reader, run, {line.position for line in lines}) if run else {}
    for batch in _LINES.batches(reader.connection, lines) if run else _one_by_one(reader, lines):
        for _, run_id, _, position, attempt, time, level, labels, message, _ in batch:
            yield wire.LogEntry(
                time=timestamp(time),
                level=level,
                message=masker.text(message.decode()),
                labels=masker.labels(json.loads(labels).items()),
                run_id=run_id,
                stage=names.get(position, ""),
                attempt=attempt,
            )


def _one_by_one(reader: ViewReader, lines: Sequence[Any]) -> Iterator[list[Row]]:
    """Read the application's own lines. A damaged line is shown as its error, since it must not hide the others."""
    for line in lines:
        try:
            yield from _LINES.batches(reader.connection, [line])
        except Damaged as error:
            yield [(*line[:7], "{}", str(error).encode(), "")]

"""Serves GetHistory: the histories of a run's workflows, with placeholders for the run's secrets.

A history is sent as pieces of serialized messages, which the client joins and then parses.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from perdure._shared import limits, validation
from perdure._shared.errors import Conflict, InvalidRequest
from perdure.v1 import run_service_pb2 as wire
from perdure.v1.workflow_pb2 import HistoryRecord
from perdure_server.core.graph import routing
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.masking.masker import REDACTED, Masker
from perdure_server.masking.secret_forms import JsonNumber
from perdure_server.views import stage_rows
from perdure_server.views.histories import history_records
from perdure_server.views.reader import ViewReader

# Reading a workflow takes a few SQL statements, so this limit bounds the time that a page takes.
_WORKFLOWS_PER_PAGE = 500


class _Cursor(NamedTuple):
    """Where a page begins. It can be inside a record, since masking can make a record larger than a reply."""

    graph_version: int
    # The workflow's position, the numbers of its entries and steps already sent, and the bytes already sent of
    # the next record.
    position: int = 0
    entries: int = 0
    steps: int = 0
    offset: int = 0
    # The id under which the previous page cached the order of this workflow's history, or 0 if it did not.
    cache_id: int = 0


def get_history(
    reader: ViewReader, request: wire.GetHistoryRequest, known_rules: int = limits.WORKFLOW_RULES
) -> wire.GetHistoryResponse:
    """Return one page of the run's histories.

    `known_rules` is the newest version of the replay rules that the caller implements. A history that was recorded
    under a newer version is refused, since the caller would misread it.
    """
    run = reader.run(request.run_id)
    start = _parse(request.page_token) if request.page_token else _Cursor(run.graph_version)
    if start.graph_version != run.graph_version:
        raise Conflict(f"the history of run {run.id} was rewritten while it was being read")

    masker = None if request.unmasked else Masker.of_run(reader.connection, run.id, numbered=True)
    response, room = wire.GetHistoryResponse(), limits.REPLY_BYTES
    data: dict[int, list[bytes]] = {}

    for workflow, cursor, serialized in _fragments(reader, run, start, masker):
        if workflow.workflow is not None and workflow.workflow.rules > known_rules:
            raise InvalidRequest(
                f"a workflow of run {run.id} began on a worker with a newer release of Perdure than this "
                "client's, which would misread its history; upgrade the client"
            )
        if cursor.position not in data and len(data) == _WORKFLOWS_PER_PAGE:
            room = 0
        piece = serialized[cursor.offset : cursor.offset + max(room, 0)]
        data.setdefault(cursor.position, []).append(piece)
        room -= len(piece) + 16
        if cursor.offset + len(piece) < len(serialized):
            cache_id = history_records.cache_index(run, workflow)
            following = cursor._replace(offset=cursor.offset + len(piece), cache_id=cache_id)
            response.next_page_token = " ".join(map(str, following))
            break

    for position, pieces in data.items():
        response.pieces.add(position=position, data=b"".join(pieces))
    return response


def _parse(page_token: str) -> _Cursor:
    if not re.fullmatch("[0-9]{1,9}( [0-9]{1,9}){5}", page_token):
        raise InvalidRequest(validation.BAD_PAGE_TOKEN)
    return _Cursor(*map(int, page_token.split()))


def _fragments(
    reader: ViewReader, run: Run, start: _Cursor, masker: Masker | None
) -> Iterator[tuple[Stage, _Cursor, bytes]]:
    """Yield each fragment of the histories from `start` on, with its workflow and the cursor that points to it.

    A fragment is a serialized `WorkflowHistory`. The fragments of one workflow, once joined, parse as its whole
    history.
    """
    for stage in stage_rows.each(reader, run, first=start.position):
        if stage.workflow is not None:
            first = (
                start if stage.position == start.position else _Cursor(start.graph_version, stage.position)
            )
            workflow = history_records.indexed(reader, run, stage, first.cache_id)
            for cursor, serialized in _fragments_of(reader, run, workflow, first, masker):
                yield workflow, cursor, serialized


def _fragments_of(
    reader: ViewReader, run: Run, stage: Stage, cursor: _Cursor, masker: Masker | None
) -> Iterator[tuple[_Cursor, bytes]]:
    assert stage.workflow is not None
    # Leave out the checksums of the context values that the workflow wrote, if secrets are masked. Code that is
    # replayed with placeholders may write other values than it first did, so the checksums would not match.
    shows_checksums = masker is None or not masker.has_secrets
    version = routing.required_version(stage)
    # The summary is sent last, so that it is as recent as the records, which may grow between pages.
    summary = wire.WorkflowHistory(
        stage=masker.text(stage.name) if masker else stage.name,
        handler=stage.handler,
        version=None if version == 1 and stage.workflow.consumed else version,
        status=f"STAGE_STATUS_{stage.status}",
        code_failed=stage.workflow.failed_at > 0,
        replay_until=stage.workflow.consumed,
        patches=stage.workflow.patches,
        unmatched_names=stage.workflow.unmatched_names,
        published=stage.workflow.published if shows_checksums else None,
    )

    for record in history_records.records(reader, run, stage, cursor.entries, cursor.steps):
        if masker is not None:
            _mask(record, masker)
        yield cursor, wire.WorkflowHistory(records=[record]).SerializeToString(deterministic=True)
        is_step = record.HasField("step")
        cursor = cursor._replace(
            entries=cursor.entries + (not is_step), steps=cursor.steps + is_step, offset=0
        )
    yield cursor, summary.SerializeToString(deterministic=True)


def _mask(record: HistoryRecord, masker: Masker) -> None:
    started, ended = record.entry.started, record.entry.step_ended
    for message, field in (
        (record.step, "input_json"),
        (started, "input_json"),
        (started.entity, "state_json"),
        (started, "key"),
        (ended, "output_json"),
    ):
        if text := getattr(message, field):
            setattr(message, field, masker.json(text) if field.endswith("_json") else masker.text(text))

    if record.HasField("step"):
        record.step.stage, record.step.target = (
            masker.text(record.step.stage),
            masker.text(record.step.target),
        )
    if ended.HasField("error"):
        ended.error.CopyFrom(masker.error(ended.error.SerializeToString()) or ended.error)
    if started.labels:
        labels = dict(masker.labels(started.labels.items()))
        started.ClearField("labels")
        started.labels.update(labels)
    for key, text in list(started.values_json.items()):
        started.values_json[key] = masker.json(text)
    for key, text in list(started.secrets_json.items()):
        secret = json.loads(text, parse_int=JsonNumber, parse_float=JsonNumber)
        started.secrets_json[key] = json.dumps(_masked_secret(secret, masker))


def _masked_secret(secret: Any, masker: Masker) -> Any:
    """Replace a secret's content but keep its structure and types, so that replayed code can still index into it."""
    if isinstance(secret, dict):
        return {masker.text(key): _masked_secret(value, masker) for key, value in secret.items()}
    if isinstance(secret, list):
        return [_masked_secret(value, masker) for value in secret]
    if isinstance(secret, JsonNumber):
        if (masked := masker.json(secret)) != secret:
            return json.loads(masked)
        return 1 if secret.lstrip("-").isdigit() else 1.0
    if isinstance(secret, str):
        return masked if (masked := masker.text(secret)) != secret else REDACTED
    return None if secret is None else True

"""A run's rows, decoded field by field, for someone who is debugging the server or its database."""

import json
from base64 import urlsafe_b64decode
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from perdure._shared.errors import NotFound
from perdure.v1 import pipeline_pb2, run_pb2
from perdure.v1.worker_service_pb2 import HandlerOffer
from perdure_server.masking.masker import Masker
from perdure_server.store import bulk, inline, row_format, tables

_run, _stage = tables.runs.c, tables.stages.c


def json_lines(connection: sa.Connection, run_id: str) -> Iterator[str]:
    """Yield a JSON object for the run's row, and then one for each stage's row, with secrets masked."""
    if not (found := bulk.read(connection, tables.runs, sa.select(tables.runs).where(_run.id == run_id))):
        raise NotFound(f"there is no run {run_id!r} in this database; give the whole id")

    masker = Masker.of_run(connection, run_id)

    def line(table: str, format_number: int, fields: dict[str, Any]) -> str:
        return json.dumps({"row": table, "format": format_number, **_masked(fields, masker)})

    run = row_format.run_fields(found[0])
    # `stopping` lists the ended attempts whose handlers may still be running. Drop the first item of each entry,
    # which is the secret nonce of the attempt's lease.
    run["stopping"] = {attempt: entry[1:] for attempt, entry in run.get("stopping", {}).items()}
    yield line("run", found[0][tables.runs.c.keys().index("format")], run)

    stages = sa.select(tables.stages).where(_stage.run_id == run_id).order_by(_stage.position)
    for stored in connection.execution_options(yield_per=500).execute(stages):
        [row] = bulk.decrypted(connection, tables.stages, [stored])
        first_attempt = inline.attempt_fields(row[-1]) if row[-1] else None
        yield line(
            "stage", stored.format, _readable(row_format.stage_fields(row)) | {"first_attempt": first_attempt}
        )


def _readable(fields: dict[str, Any]) -> dict[str, Any]:
    """Decode the fields of a stage that are stored as bytes."""
    tag, of_kind = fields["kind"]
    fields["kind"] = {"tag": tag, **of_kind}
    fields["spec"] = _to_dict(pipeline_pb2.Stage.FromString(fields["spec"]))
    for name in ("error", "stop_error"):
        fields[name] = _decoded(run_pb2.Error, fields[name])
    if decisions := fields.get("earlier_decisions"):
        fields["earlier_decisions"] = [_decoded(run_pb2.Decision, each) for each in decisions]
    if lease := fields["lease"]:
        lease["options"] = _decoded(HandlerOffer, lease["options"])
        # The nonce is secret: anyone who saw it could report a result for the attempt.
        del lease["nonce"]
    if approval := fields["approval"]:
        approval["message"] = urlsafe_b64decode(approval["message"]).decode()
        approval["decision"] = _decoded(run_pb2.Decision, approval["decision"])
    return fields


def _decoded(message_type: type[Message], base64: str | None) -> dict[str, Any] | None:
    return None if base64 is None else _to_dict(message_type.FromString(urlsafe_b64decode(base64)))


def _to_dict(message: Message) -> dict[str, Any]:
    return MessageToDict(message, preserving_proto_field_name=True)


def _masked(value: Any, masker: Masker) -> Any:
    """Return a JSON value with the secrets in all its strings masked. The keys of objects are left as they are."""
    if isinstance(value, dict):
        return {key: _masked(each, masker) for key, each in value.items()}
    if isinstance(value, list):
        return [_masked(each, masker) for each in value]
    return masker.text(value) if isinstance(value, str) else value

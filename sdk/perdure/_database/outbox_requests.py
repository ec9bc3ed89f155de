"""Builds, checks and encodes the requests that an outbox stores. All of an outbox's payloads pass through here."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from google.protobuf.message import DecodeError

from perdure._client.request_ids import request_id
from perdure._client.starting import start_request
from perdure._definitions.handler import Handler
from perdure._definitions.pipeline import Pipeline
from perdure._definitions.stage import HandlerOrName
from perdure._definitions.start_options import StartOptions
from perdure._payloads.blob import current_server, without_uploads
from perdure._payloads.codec import PLAIN, Packed
from perdure._shared import limits, validation
from perdure._shared.errors import InvalidRequest
from perdure.v1.run_service_pb2 import SignalRunRequest
from perdure.v1.transaction_service_pb2 import OutboxRequest

_NO_UPLOADS = without_uploads(
    "the outbox calls no server, so it can't upload a Blob; pass it the result of client.blobs.put(blob) instead"
)


@contextmanager
def _only_stored_blobs() -> Iterator[None]:
    """Outside a handler, which uploads its blobs by itself, refuse a blob that only this process has."""
    token = current_server.set(current_server.get() or _NO_UPLOADS)
    try:
        yield
    finally:
        current_server.reset(token)


@_only_stored_blobs()
def start(work: Pipeline | HandlerOrName, input: Any, options: StartOptions) -> OutboxRequest:
    """Return the request. It is checked more closely than a client's, since the server's refusal would come late."""
    request = start_request(work, input, options)
    request.idempotency_key = request.idempotency_key or f"outbox-{uuid.uuid4().hex}"

    pipeline = request.pipeline
    validation.check_name(pipeline.name, "the pipeline's name")
    validation.check_labels(pipeline.labels)
    validation.check_seconds(pipeline.delay_seconds, "delay", zero_allowed=True)
    if not pipeline.stages:
        raise InvalidRequest("the pipeline has no stages")
    for stage in pipeline.stages:
        Packed(stage.input_json, stage.input_hints).check_size(f"stage {stage.name!r}: input")
    Packed(pipeline.signal.payload_json, pipeline.signal.payload_hints).check_size("the signal's payload")
    context = [*pipeline.values_json.values(), *pipeline.secrets_json.values()]
    validation.check_size(sum(len(each.encode()) for each in context), limits.CONTEXT_BYTES, "the context")

    if isinstance(work, Handler) and not pipeline.debounce.keep_all:
        work._signature.bind(pipeline.stages[0].input_json, None, pipeline.stages[0].input_hints)
    return OutboxRequest(start=request)


@_only_stored_blobs()
def signal(run: str, name: str, payload: Any, id: str | None) -> OutboxRequest:
    if not isinstance(run, str):
        raise TypeError(f"run must be a run's idempotency key or its id, not a {type(run).__name__}")
    validation.check_name(run, "run")
    validation.check_name(name, "the signal's name")
    if id is not None:
        validation.check_name(id, "id")
    packed = PLAIN.pack(payload, "payload")
    packed.check_size("payload")

    # The server forgets a request id after some days, but a run remembers its signals' ids.
    unique = request_id()
    return OutboxRequest(
        signal=SignalRunRequest(
            run_id=run,
            name=name,
            payload_json=packed.json,
            payload_hints=packed.hints,
            id=id or f"outbox-{unique}",
            request_id=unique,
        )
    )


def encode(request: OutboxRequest) -> bytes:
    """Return what the request's row holds."""
    data = request.SerializeToString()
    validation.check_size(len(data), limits.REQUEST_BYTES - limits.KIB, "the request")
    return data


def decode(data: bytes) -> OutboxRequest:
    """Return the request of a row. A damaged row gives an empty request, which the server refuses."""
    try:
        return OutboxRequest.FromString(data)
    except DecodeError:
        return OutboxRequest()

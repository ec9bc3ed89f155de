"""Builds and batches the requests that start runs."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from perdure._client.drivers import Call, CallSequence
from perdure._client.request_ids import request_id
from perdure._definitions.pipeline import Pipeline
from perdure._definitions.stage import HandlerOrName
from perdure._definitions.start_options import StartOptions, start_message
from perdure._shared import limits
from perdure._shared.errors import InvalidRequest, PerdureError
from perdure._shared.status_codes import error_of
from perdure._util.tracing import start_span
from perdure.v1 import run_service_pb2 as wire


def start_request(work: Pipeline | HandlerOrName, input: Any, options: StartOptions) -> wire.StartRunRequest:
    message = start_message(work, input, options)
    traceparent, tracestate = start_span(message.name)
    return wire.StartRunRequest(
        pipeline=message,
        idempotency_key=options.get("idempotency_key"),
        request_id=request_id(),
        traceparent=traceparent,
        tracestate=tracestate,
    )


def start_many(
    pipelines: Iterable[Pipeline], idempotency_keys: Iterable[str | None] | None
) -> CallSequence[list[wire.StartRunResponse | PerdureError]]:
    """Start the pipelines. Return for each, in order, the server's reply or the error that refused it."""
    given = list(pipelines)
    keys = [None] * len(given) if idempotency_keys is None else list(idempotency_keys)
    if len(keys) != len(given):
        raise InvalidRequest(f"there are {len(given)} pipelines but {len(keys)} idempotency_keys")

    requests = [
        start_request(each, None, {"idempotency_key": key}) for each, key in zip(given, keys, strict=True)
    ]
    outcomes: list[wire.StartRunResponse | PerdureError] = []
    for batch in _batches(requests):
        try:
            reply = yield Call("StartRuns", wire.StartRunsRequest(requests=batch))
        except InvalidRequest as too_large:
            outcomes += [too_large] * len(batch)
            continue

        for answer in reply.answers:
            refused = answer.HasField("refused")
            outcomes.append(
                error_of(answer.refused.code, answer.refused.message) if refused else answer.started
            )
    return outcomes


def _batches(requests: Sequence[wire.StartRunRequest]) -> Iterator[list[wire.StartRunRequest]]:
    """Split requests into batches. A large request goes alone, so that no other is refused for its size."""
    batch: list[wire.StartRunRequest] = []
    room = limits.BATCH_BYTES
    for request in requests:
        size = request.ByteSize()
        if batch and (size > room or len(batch) == limits.STARTS_PER_CALL):
            yield batch
            batch, room = [], limits.BATCH_BYTES
        batch.append(request)
        room -= size
    if batch:
        yield batch

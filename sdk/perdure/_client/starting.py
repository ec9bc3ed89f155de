"""Builds and batches the requests that start runs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypedDict, Unpack

from perdure._client.drivers import Call, CallSequence
from perdure._client.request_ids import request_id
from perdure._definitions.arguments import Duration, optional_seconds
from perdure._definitions.pipeline import Pipeline, as_pipeline, pipeline_message
from perdure._shared import limits, validation
from perdure._shared.errors import InvalidRequest, PerdureError
from perdure._shared.status_codes import error_of
from perdure._util.tracing import start_span
from perdure.v1 import run_service_pb2 as wire


class StartOptions(TypedDict, total=False):
    """The keyword arguments of `start`.

    - `idempotency_key` makes a repeated start return the run that already exists.
    - `delay` is how long the run waits before its stages begin.
    - `priority` is the default priority of the run's stages.
    - `labels`, `values` and `secrets` are added to the pipeline's own, for this run only.
    """

    idempotency_key: str | None
    delay: Duration | None
    priority: int | None
    labels: Mapping[str, str] | None
    values: Mapping[str, Any] | None
    secrets: Mapping[str, Any] | None


def start_request(pipeline: Pipeline, **options: Unpack[StartOptions]) -> wire.StartRunRequest:
    if unknown := options.keys() - StartOptions.__optional_keys__:
        raise TypeError(f"start() got an unexpected keyword argument {min(unknown)!r}")

    key = options.get("idempotency_key")
    if key is not None:
        validation.check_name(key, "idempotency_key")

    message = pipeline_message(
        pipeline,
        options.get("labels"),
        options.get("values"),
        options.get("secrets"),
        options.get("priority"),
    )
    message.delay_seconds = optional_seconds(options.get("delay"), "delay") or 0
    traceparent, tracestate = start_span(message.name)
    return wire.StartRunRequest(
        pipeline=message,
        idempotency_key=key,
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
        start_request(as_pipeline(each, None), idempotency_key=key)
        for each, key in zip(given, keys, strict=True)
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

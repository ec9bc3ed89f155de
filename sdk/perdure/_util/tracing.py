"""OpenTelemetry spans, made only in a process that has imported OpenTelemetry. Others skip even the import."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from perdure.v1.worker_service_pb2 import Result, Task

_NO_SPAN = nullcontext()


def is_loaded() -> bool:
    return "opentelemetry.trace" in sys.modules


def start_span(name: str) -> tuple[str, str]:
    """Mark the start of a run in the caller's trace, and return its `traceparent` and `tracestate`."""
    if not is_loaded():
        return "", ""

    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    carrier: dict[str, str] = {}
    with trace.get_tracer("perdure").start_as_current_span(f"start {name}", kind=trace.SpanKind.PRODUCER):
        TraceContextTextMapPropagator().inject(carrier)
    return carrier.get("traceparent", ""), carrier.get("tracestate", "")


def current_trace() -> dict[str, str]:
    """Return what `continue_trace` needs in another process."""
    carrier: dict[str, str] = {}
    if is_loaded():
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(carrier)
    return carrier


def continue_trace(carrier: dict[str, str]) -> None:
    """Put the later spans of this asyncio task under the span that was current in `current_trace`."""
    if carrier and is_loaded():
        from opentelemetry import context
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        context.attach(TraceContextTextMapPropagator().extract(carrier))


def attempt_span(task: Task) -> AbstractContextManager[Any]:
    return _attempt_span(task) if is_loaded() else _NO_SPAN


def note_result(span: Any, result: Result) -> None:
    """Mark the span as failed if the result is a failure. The message is left out, as it may contain a secret."""
    if span is None:
        return

    from opentelemetry.trace import StatusCode

    failure = result.turn.failure if result.HasField("turn") else result.failure
    if code := failure.code or (result.turn.stalled and "WORKFLOW_STALLED"):
        span.set_attribute("error.type", code)
        span.set_status(StatusCode.ERROR)


@contextmanager
def _attempt_span(task: Task) -> Iterator[Any]:
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    carrier = {"traceparent": task.traceparent, "tracestate": task.tracestate}
    with trace.get_tracer("perdure").start_as_current_span(
        f"{'turn' if task.HasField('turn') else 'attempt'} {task.handler}",
        context=TraceContextTextMapPropagator().extract(carrier),
        kind=trace.SpanKind.CONSUMER,
        attributes={
            "perdure.run_id": task.run_id,
            "perdure.stage": task.stage,
            "perdure.attempt": task.attempt,
        },
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        yield span

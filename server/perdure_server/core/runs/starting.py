"""Starts a run."""

from perdure._shared import truncation, validation
from perdure._shared.errors import InvalidRequest
from perdure.v1 import pipeline_pb2
from perdure.v1.worker_service_pb2 import ContextPatch
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import planning, progress
from perdure_server.core.model.run import Run
from perdure_server.core.runs import run_context, trace_context
from perdure_server.core.runs.fingerprints import fingerprint


def start(
    app: str,
    pipeline: pipeline_pb2.Pipeline,
    idempotency_key: str,
    ctx: DecisionContext,
    traceparent: str = "",
    tracestate: str = "",
) -> Run:
    """Validate a pipeline, create its run, and begin the stages that have no dependencies."""
    validation.check_name(pipeline.name, "the pipeline's name")
    validation.check_labels(pipeline.labels)
    validation.check_seconds(pipeline.delay_seconds, "delay", zero_allowed=True)
    if not pipeline.stages:
        raise InvalidRequest("stages: a pipeline needs at least one")

    traceparent, tracestate = trace_context.sanitize(traceparent, tracestate)
    run = Run(
        id=ctx.ids.make(ctx.now),
        app=app,
        name=pipeline.name,
        labels=dict(pipeline.labels),
        priority=pipeline.priority,
        idempotency_key=idempotency_key or None,
        fingerprint=fingerprint(pipeline) if idempotency_key else None,
        result_position=0,
        created_at=ctx.now,
        traceparent=traceparent,
        tracestate=tracestate,
        starts_at=ctx.now + pipeline.delay_seconds,
    )
    planned = planning.plan(run, pipeline.stages)
    run.result_position = _result_position(pipeline.result, planned)
    patch = None
    if pipeline.values_json or pipeline.secrets_json:
        patch = ContextPatch(
            values_json=pipeline.values_json,
            secrets_json=pipeline.secrets_json,
            values_hints=pipeline.values_hints,
        )
    run_context.check(run, patch)

    run_context.apply(run, patch, ctx)
    progress.advance(run, progress.add(run, planned, None, ctx), ctx)
    return run


def _result_position(name: str, planned: list[planning.Planned]) -> int:
    """Return the position of the stage whose output is the run's result. By default that is the last stage."""
    if not name:
        return planned[-1].position

    for new in planned:
        if new.spec.name == name:
            return new.position
    raise InvalidRequest(f"result names no stage {truncation.quoted(name)}")

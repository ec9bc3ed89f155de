"""Creates a run. `coordination/starts.py` decides whether a start with a key, or an idempotency key, needs one."""

from typing import NamedTuple

from perdure._shared import truncation, validation
from perdure._shared.errors import InvalidRequest
from perdure.v1 import pipeline_pb2
from perdure.v1.worker_service_pb2 import ContextPatch
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import planning, progress
from perdure_server.core.model.admission import Admission
from perdure_server.core.model.run import Run
from perdure_server.core.runs import run_context, trace_context


class PreparedRun(NamedTuple):
    """A valid pipeline, and its run, which has no stages or context yet and is not among the changes."""

    run: Run
    planned: list[planning.Planned]
    patch: ContextPatch | None


def start(
    app: str,
    pipeline: pipeline_pb2.Pipeline,
    ctx: DecisionContext,
    traceparent: str = "",
    tracestate: str = "",
) -> Run:
    """Validate a pipeline that has no key, and create its run."""
    if pipeline.key:
        raise InvalidRequest("key: this start can have none; a schedule keeps its runs apart with overlap")
    return create(prepare(app, pipeline, ctx, traceparent, tracestate), ctx)


def prepare(
    app: str, pipeline: pipeline_pb2.Pipeline, ctx: DecisionContext, traceparent: str, tracestate: str
) -> PreparedRun:
    """Validate a pipeline, without changing anything."""
    validation.check_name(pipeline.name, "the pipeline's name")
    validation.check_labels(pipeline.labels)
    validation.check_seconds(pipeline.delay_seconds, "delay", zero_allowed=True)
    validation.check_key_options(pipeline)
    if not pipeline.stages:
        raise InvalidRequest("stages: a pipeline needs at least one")

    traceparent, tracestate = trace_context.sanitize(traceparent, tracestate)
    run = Run(
        id=ctx.ids.make(ctx.now),
        app=app,
        name=pipeline.name,
        labels=dict(pipeline.labels),
        priority=pipeline.priority,
        idempotency_key=None,
        fingerprint=None,
        result_position=0,
        created_at=ctx.now,
        traceparent=traceparent,
        tracestate=tracestate,
        starts_at=ctx.now + pipeline.delay_seconds,
        key=pipeline.key or None,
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
    return PreparedRun(run, planned, patch)


def create(prepared: PreparedRun, ctx: DecisionContext) -> Run:
    """Store the run. Its stages that have no dependencies begin, unless it must wait for its turn."""
    run = prepared.run
    await_turn(run, ctx)
    run_context.apply(run, prepared.patch, ctx)
    progress.advance(run, progress.add(run, prepared.planned, None, ctx), ctx)
    return run


def await_turn(run: Run, ctx: DecisionContext) -> None:
    """Make a run that is being started or reopened wait for its turn, if it has a key or an `open_runs` limit."""
    if run.key is not None or (ctx.policies and ctx.policies.run_queues(run)):
        run.is_waiting, run.admission = True, run.admission or Admission()
        ctx.follow_up(run)


def _result_position(name: str, planned: list[planning.Planned]) -> int:
    """Return the position of the stage whose output is the run's result. By default that is the last stage."""
    if not name:
        return planned[-1].position
    for new in planned:
        if new.spec.name == name:
            return new.position
    raise InvalidRequest(f"result names no stage {truncation.quoted(name)}")

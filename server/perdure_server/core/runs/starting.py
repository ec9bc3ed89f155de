"""The life of a run: its start, and its timers."""

from perdure._shared import truncation, validation
from perdure._shared.enums import StageStatus
from perdure._shared.errors import InvalidRequest
from perdure.v1 import pipeline_pb2
from perdure.v1.worker_service_pb2 import ContextPatch
from perdure_server.core.attempts import leases
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import cancelling, planning, progress, transitions
from perdure_server.core.kinds import waits
from perdure_server.core.model.run import Run, Stage, StopReason
from perdure_server.core.rerun import reruns
from perdure_server.core.runs import run_context, trace_context
from perdure_server.core.runs.fingerprints import fingerprint
from perdure_server.core.workflows import endings


def start(
    app: str,
    pipeline: pipeline_pb2.Pipeline,
    idempotency_key: str,
    ctx: DecisionContext,
    traceparent: str = "",
    tracestate: str = "",
) -> Run:
    validation.check_name(pipeline.name, "the pipeline's name")
    validation.check_labels(pipeline.labels)
    validation.check_seconds(pipeline.delay_seconds, "delay", zero_allowed=True)
    if not pipeline.stages:
        raise InvalidRequest("stages: a pipeline needs at least one")

    traceparent, tracestate = trace_context.kept(traceparent, tracestate)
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


def wake(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """Act on the stage's timer, if it has come."""
    if stage.due_at is None or stage.due_at > ctx.now:
        return

    ctx.changes.lateness.append(ctx.now - stage.due_at)
    if (
        stage.status.is_terminal
        and stage.lease
        and (at := leases.grace_ends(run, stage.lease, ctx)) > ctx.now
    ):
        stage.due_at = at
        ctx.touch(run, stage)
    elif stage.status.is_terminal:
        transitions.note_stopped(run, stage, ctx)
        progress.advance(run, [stage], ctx)
    elif stage.status is StageStatus.RUNNING:
        leases.expire(run, stage, ctx)
    elif stage.deadline is not None and stage.deadline <= ctx.now:
        _reach_deadline(run, stage, ctx)
    elif stage.workflow is not None and stage.workflow.restart:
        endings.run_again(run, stage, ctx)
    else:
        waits.begin(run, stage, ctx)
        progress.advance(run, [stage], ctx)
    reruns.finish_pending_rerun(run, ctx)


def _reach_deadline(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    if stage.status is StageStatus.SLEEPING and not stage.handler:
        progress.complete(run, stage, "null", ctx)
    elif cancelling.can_compensate(stage):
        stopped = cancelling.stop(run, stage, StopReason.FAIL, ctx, waits.timeout_error(stage))
        progress.advance(run, stopped, ctx)
    else:
        progress.fail(run, stage, waits.timeout_error(stage), ctx)


def _result_position(name: str, planned: list[planning.Planned]) -> int:
    if not name:
        return planned[-1].position

    for new in planned:
        if new.spec.name == name:
            return new.position
    raise InvalidRequest(f"result names no stage {truncation.quoted(name)}")

"""The life of a run: its start, and its timers."""

from perdure._shared import limits
from perdure._shared.enums import StageStatus
from perdure._shared.errors import InvalidRequest
from perdure.v1 import pipeline_pb2
from perdure.v1.worker_service_pb2 import ContextPatch
from perdure_server.core.attempts import leases
from perdure_server.core.decision import Moment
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
    moment: Moment,
    traceparent: str = "",
    tracestate: str = "",
) -> Run:
    limits.check_name(pipeline.name, "the pipeline's name")
    limits.check_labels(pipeline.labels)
    limits.check_seconds(pipeline.delay_seconds, "delay", zero_allowed=True)
    if not pipeline.stages:
        raise InvalidRequest("stages: a pipeline needs at least one")

    traceparent, tracestate = trace_context.kept(traceparent, tracestate)
    run = Run(
        id=moment.ids.make(moment.now),
        app=app,
        name=pipeline.name,
        labels=dict(pipeline.labels),
        priority=pipeline.priority,
        idempotency_key=idempotency_key or None,
        fingerprint=fingerprint(pipeline) if idempotency_key else None,
        result_position=0,
        created_at=moment.now,
        traceparent=traceparent,
        tracestate=tracestate,
        starts_at=moment.now + pipeline.delay_seconds,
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

    run_context.apply(run, patch, moment)
    progress.advance(run, progress.add(run, planned, None, moment), moment)
    return run


def wake(run: Run, stage: Stage, moment: Moment) -> None:
    """Act on the stage's timer, if it has come."""
    if stage.due_at is None or stage.due_at > moment.now:
        return

    moment.changes.lateness.append(moment.now - stage.due_at)
    if (
        stage.status.is_terminal
        and stage.lease
        and (at := leases.grace_ends(run, stage.lease, moment)) > moment.now
    ):
        stage.due_at = at
        moment.touch(run, stage)
    elif stage.status.is_terminal:
        transitions.note_stopped(run, stage, moment)
        progress.advance(run, [stage], moment)
    elif stage.status is StageStatus.RUNNING:
        leases.expire(run, stage, moment)
    elif stage.deadline is not None and stage.deadline <= moment.now:
        _reach_deadline(run, stage, moment)
    elif stage.workflow is not None and stage.workflow.restart:
        endings.run_again(run, stage, moment)
    else:
        waits.begin(run, stage, moment)
        progress.advance(run, [stage], moment)
    reruns.finish_pending_rerun(run, moment)


def _reach_deadline(run: Run, stage: Stage, moment: Moment) -> None:
    if stage.status is StageStatus.SLEEPING and not stage.handler:
        progress.complete(run, stage, "null", moment)
    elif cancelling.can_compensate(stage):
        stopped = cancelling.stop(run, stage, StopReason.FAIL, moment, waits.timeout_error(stage))
        progress.advance(run, stopped, moment)
    else:
        progress.fail(run, stage, waits.timeout_error(stage), moment)


def _result_position(name: str, planned: list[planning.Planned]) -> int:
    if not name:
        return planned[-1].position

    for new in planned:
        if new.spec.name == name:
            return new.position
    raise InvalidRequest(f"result names no stage {limits.quoted(name)}")

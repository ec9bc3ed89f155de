"""The life of a run: its start, and its timers."""

from perdure import _limits as limits
from perdure._enums import StageStatus
from perdure._errors import InvalidRequest
from perdure.v1 import pipeline_pb2
from perdure.v1.worker_service_pb2 import ContextPatch
from perdure_server.core import (
    cancelling,
    context,
    definitions,
    endings,
    graph,
    leases,
    repair,
    stages,
    traces,
    waits,
)
from perdure_server.core.fingerprints import fingerprint
from perdure_server.core.model import Run, Stage, StopReason
from perdure_server.core.moment import Moment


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

    traceparent, tracestate = traces.kept(traceparent, tracestate)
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
    planned = definitions.plan(run, pipeline.stages)
    run.result_position = _result_position(pipeline.result, planned)
    patch = None
    if pipeline.values_json or pipeline.secrets_json:
        patch = ContextPatch(
            values_json=pipeline.values_json,
            secrets_json=pipeline.secrets_json,
            values_hints=pipeline.values_hints,
        )
    context.check(run, patch)

    context.apply(run, patch, moment)
    graph.advance(run, graph.add(run, planned, None, moment), moment)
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
        stages.note_stopped(run, stage, moment)
        graph.advance(run, [stage], moment)
    elif stage.status is StageStatus.RUNNING:
        leases.expire(run, stage, moment)
    elif stage.deadline is not None and stage.deadline <= moment.now:
        _reach_deadline(run, stage, moment)
    elif stage.workflow is not None and stage.workflow.restart:
        endings.run_again(run, stage, moment)
    else:
        waits.begin(run, stage, moment)
        graph.advance(run, [stage], moment)
    repair.finish_pending_rerun(run, moment)


def _reach_deadline(run: Run, stage: Stage, moment: Moment) -> None:
    if stage.status is StageStatus.SLEEPING and not stage.handler:
        graph.complete(run, stage, "null", moment)
    elif cancelling.can_compensate(stage):
        stopped = cancelling.stop(run, stage, StopReason.FAIL, moment, waits.timeout_error(stage))
        graph.advance(run, stopped, moment)
    else:
        graph.fail(run, stage, waits.timeout_error(stage), moment)


def _result_position(name: str, planned: list[definitions.Planned]) -> int:
    if not name:
        return planned[-1].position

    for new in planned:
        if new.spec.name == name:
            return new.position
    raise InvalidRequest(f"result names no stage {limits.quoted(name)}")

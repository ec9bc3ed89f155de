"""The life of a run: its start, its timers, and its cancellation."""

from perdure import _limits as limits
from perdure._enums import RunStatus, StageStatus
from perdure._errors import Conflict, InvalidRequest
from perdure.v1 import pipeline_pb2
from perdure.v1.worker_service_pb2 import ContextPatch
from perdure_server.core import context, definitions, graph, leases, stages
from perdure_server.core.fingerprints import fingerprint
from perdure_server.core.model import Run, Stage
from perdure_server.core.moment import Moment


def start(app: str, pipeline: pipeline_pb2.Pipeline, idempotency_key: str, moment: Moment) -> Run:
    limits.check_name(pipeline.name, "the pipeline's name")
    limits.check_labels(pipeline.labels)
    if not pipeline.stages:
        raise InvalidRequest("stages: a pipeline needs at least one")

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
    )
    planned = definitions.plan(run, pipeline.stages)
    run.result_position = _result_position(pipeline.result, planned)
    patch = None
    if pipeline.values_json or pipeline.secrets_json:
        patch = ContextPatch(values_json=pipeline.values_json, secrets_json=pipeline.secrets_json)
    context.check(run, patch)

    context.apply(run, patch, moment)
    graph.advance(run, graph.add(run, planned, None, moment), moment)
    return run


def wake(run: Run, stage: Stage, moment: Moment) -> None:
    """Act on the stage's timer, if it has come."""
    if stage.due_at is None or stage.due_at > moment.now:
        return

    if stage.status is StageStatus.RUNNING:
        leases.expire(run, stage, moment)
    else:
        stages.put_back(run, stage, 0, moment)


def cancel(run: Run, moment: Moment) -> None:
    if run.status is RunStatus.CANCELLED:
        return
    if run.status.is_terminal:
        raise Conflict(f"run {run.id} has already ended as {run.status}, so it cannot be cancelled")

    for stage in run.stages.values():
        if not stage.status.is_terminal:
            stages.end(run, stage, StageStatus.CANCELLED, moment)
    run.status = RunStatus.CANCELLED
    run.ended_at = moment.now
    moment.touch(run)


def _result_position(name: str, planned: list[definitions.Planned]) -> int:
    if not name:
        return planned[-1].position

    for new in planned:
        if new.spec.name == name:
            return new.position
    raise InvalidRequest(f"result names no stage {limits.quoted(name)}")

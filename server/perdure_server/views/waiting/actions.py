"""Decides which actions would move a run or a stage on.

The dashboard shows these actions as buttons, and `perdure show` as commands. Neither has rules of its own.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice

from perdure._shared.enums import ErrorCode, RunStatus, StageStatus
from perdure._shared.errors import Conflict
from perdure.v1 import outline_service_pb2 as wire
from perdure.v1.outline_service_pb2 import SuggestedAction
from perdure.v1.run_pb2 import Error
from perdure_server.core.attempts.leases import NEEDS_NEWER_WORKER
from perdure_server.core.kinds.signal_wait import SignalWaitKind
from perdure_server.core.model.route import Route
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.rerun import rewinding
from perdure_server.store import tables
from perdure_server.views import entities, stage_rows
from perdure_server.views.reader import ViewReader
from perdure_server.views.waiting import routes
from perdure_server.views.waiting.urgency import Condition, Obstacle

# The most stages that are read to choose one action.
_MOST_READ = 50
_column = tables.stages.c

_BY_RUN_STATUS = {
    RunStatus.PAUSED: wire.ACTION_KIND_RESUME,
    RunStatus.CANCELLING: wire.ACTION_KIND_FORCE_CANCEL,
}


def for_run(
    reader: ViewReader, run: Run, unserved: Sequence[Route], *, can_go_on: bool
) -> Iterator[SuggestedAction]:
    """Yield the actions that concern the whole run, and not one of its stages.

    `can_go_on` says that a plain rerun would find a stage to run, and no stage of `cancelled_workflow`.
    """
    if run.status in _BY_RUN_STATUS:
        yield SuggestedAction(kind=_BY_RUN_STATUS[run.status])
    elif run.status is RunStatus.CANCELLED and can_go_on and not rerun_refusal(reader, run):
        yield SuggestedAction(kind=wire.ACTION_KIND_RERUN_CANCELLED)
    yield from _start_worker(reader, unserved)


def _start_worker(reader: ViewReader, unserved: Sequence[Route]) -> Iterator[SuggestedAction]:
    """Suggest a worker for these routes, except those to one worker's own queue, which no new worker can list."""
    if wanted := [route for route in unserved if not route.is_to_one_worker]:
        yield SuggestedAction(
            kind=wire.ACTION_KIND_START_WORKER,
            handlers=sorted({route.handler for route in wanted}),
            queues=sorted({queue for route in wanted if (queue := routes.needed_queue(reader, route))}),
        )


def for_stage(reader: ViewReader, run: Run, stage: Stage, condition: Condition) -> Iterator[SuggestedAction]:
    """Yield the actions for a stage that is in this condition. The action most likely to be wanted comes first."""

    on_stage = partial(_on, stage)
    may_rerun = run.status not in (RunStatus.CANCELLING, RunStatus.CANCELLED)
    # A step can't be skipped, since its workflow needs the result. Skipping a whole workflow is allowed, but is
    # seldom what is wanted, since none of its remaining code would run.
    is_worth_skipping = not stage.in_workflow and not stage.is_workflow

    match condition:
        case StageStatus.CANCELLED | StageStatus.FAILED if rerun_refusal(reader, run):
            if condition is StageStatus.FAILED and stage.position == run.failed_position:
                yield SuggestedAction(kind=wire.ACTION_KIND_READ_LOGS)
        case StageStatus.STALLED if Error.FromString(stage.error or b"").details_json == NEEDS_NEWER_WORKER:
            yield from _start_worker(reader, [Route(stage.handler, stage.queue)])
        case StageStatus.STALLED:
            yield on_stage(wire.ACTION_KIND_DEPLOY_MATCHING_CODE)
            if may_rerun:
                yield on_stage(wire.ACTION_KIND_RESTART_WORKFLOW)
        case StageStatus.WAITING_FOR_APPROVAL:
            yield on_stage(wire.ACTION_KIND_APPROVE)
            yield on_stage(wire.ACTION_KIND_REJECT)
        case StageStatus.WAITING_FOR_SIGNAL if isinstance(stage.kind, SignalWaitKind):
            yield on_stage(wire.ACTION_KIND_SEND_SIGNAL, stage.kind.signal)
        case StageStatus.CANCELLED if run.status is RunStatus.CANCELLED and stage.is_workflow:
            yield on_stage(wire.ACTION_KIND_RESTART_WORKFLOW)
        case Obstacle.HELD:
            yield on_stage(wire.ACTION_KIND_INSPECT_POLICY)
        case StageStatus.RETRY_SCHEDULED:
            yield on_stage(wire.ACTION_KIND_READ_LOGS)
            # Rerunning a step rewinds its workflow, which would remove any steps that have started since.
            if may_rerun and not stage.in_workflow:
                yield on_stage(wire.ACTION_KIND_RETRY_NOW)
            if may_rerun and is_worth_skipping:
                yield on_stage(wire.ACTION_KIND_SKIP)
        case StageStatus.FAILED if may_rerun and stage.position == run.failed_position:
            if Error.FromString(stage.error or b"").code == ErrorCode.WORKER_GONE:
                yield from _choose_another_worker(reader, run, stage)
            elif _has_compensated(reader, run, stage):
                yield on_stage(wire.ACTION_KIND_RESTART_WORKFLOW)
                yield SuggestedAction(kind=wire.ACTION_KIND_FORCE_RERUN)
            else:
                yield SuggestedAction(kind=wire.ACTION_KIND_RERUN_FAILED)
            if is_worth_skipping:
                yield on_stage(wire.ACTION_KIND_SKIP)
            if stage.kind.runs_handler:
                yield SuggestedAction(kind=wire.ACTION_KIND_READ_LOGS)


def _on(stage: Stage, kind: wire.ActionKind, signal: str = "") -> SuggestedAction:
    return SuggestedAction(kind=kind, stage=stage.name, position=stage.position, signal=signal)


def _choose_another_worker(reader: ViewReader, run: Run, failed: Stage) -> Iterator[SuggestedAction]:
    """Suggest a rerun of the code that chose a gone worker's queue. A plain rerun would use that queue again."""
    if failed.is_workflow and not Route(failed.handler, failed.queue).is_to_one_worker:
        yield _on(failed, wire.ACTION_KIND_RESTART_WORKFLOW)
    elif failed.parent is not None:
        yield _on(stage_rows.at_position(reader, run, failed.parent), wire.ACTION_KIND_RESTART_WORKFLOW)


def rerun_refusal(reader: ViewReader, run: Run) -> str | None:
    """If the run is an ended call of an entity that can't be rerun, return the reason."""
    if run.entity_call is not None and run.status.is_terminal:
        try:
            entities.check_rerun(reader, run, run.entity_call)
        except Conflict as refusal:
            return str(refusal)
    return None


def cancelled_workflow(reader: ViewReader, run: Run) -> Stage | None:
    """Return a cancelled workflow that has steps. It may have compensated, so a plain rerun would be refused."""
    parents = islice(
        stage_rows.each(reader, run, _column.status == "CANCELLED", stage_rows.HAS_CHILDREN), _MOST_READ
    )
    return next((stage for stage in parents if stage.workflow is not None and not stage.in_workflow), None)


def _has_compensated(reader: ViewReader, run: Run, stage: Stage) -> bool:
    """Return whether a failed workflow's last steps include a compensation, so a plain rerun would be refused."""
    if stage.workflow is None:
        return False
    last = stage_rows.last_children(reader, run, stage.position, _MOST_READ)
    last_steps = chain.from_iterable(stage_rows.at_positions(reader, run, last))
    return rewinding.compensation(stage, last_steps) is not None

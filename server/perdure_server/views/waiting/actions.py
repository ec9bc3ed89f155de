"""Decides which actions would move a run or a stage on.

The dashboard shows these actions as buttons, and `perdure show` as commands. Neither has rules of its own.
"""

from collections.abc import Iterator, Sequence

from perdure._shared.enums import RunStatus, StageStatus
from perdure.v1 import outline_service_pb2 as wire
from perdure.v1.outline_service_pb2 import SuggestedAction
from perdure_server.core.kinds.signal_wait import SignalWaitKind
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.views.waiting.urgency import Condition, Obstacle

_BY_RUN_STATUS = {
    RunStatus.PAUSED: wire.ACTION_KIND_RESUME,
    RunStatus.CANCELLING: wire.ACTION_KIND_FORCE_CANCEL,
    RunStatus.CANCELLED: wire.ACTION_KIND_RERUN_CANCELLED,
}


def for_run(run: Run, unserved_handlers: Sequence[str]) -> Iterator[SuggestedAction]:
    """Yield the actions that concern the whole run, and not one of its stages."""
    if run.status in _BY_RUN_STATUS:
        yield SuggestedAction(kind=_BY_RUN_STATUS[run.status])
    if unserved_handlers:
        yield SuggestedAction(kind=wire.ACTION_KIND_START_WORKER, handlers=unserved_handlers)


def for_stage(run: Run, stage: Stage, condition: Condition) -> Iterator[SuggestedAction]:
    """Yield the actions for a stage that is in this condition. The action most likely to be wanted comes first."""

    def on_stage(kind: wire.ActionKind) -> SuggestedAction:
        return SuggestedAction(kind=kind, stage=stage.name)

    may_rerun = run.status not in (RunStatus.CANCELLING, RunStatus.CANCELLED)
    # A step can't be skipped, since its workflow needs the result. Skipping a whole workflow is allowed, but is
    # seldom what is wanted, since none of its remaining code would run.
    is_worth_skipping = not stage.in_workflow and not stage.is_workflow

    match condition:
        case StageStatus.STALLED:
            yield on_stage(wire.ACTION_KIND_DEPLOY_MATCHING_CODE)
            if may_rerun:
                yield on_stage(wire.ACTION_KIND_RESTART_WORKFLOW)
        case StageStatus.WAITING_FOR_APPROVAL:
            yield on_stage(wire.ACTION_KIND_APPROVE)
            yield on_stage(wire.ACTION_KIND_REJECT)
        case StageStatus.WAITING_FOR_SIGNAL if isinstance(stage.kind, SignalWaitKind):
            yield SuggestedAction(
                kind=wire.ACTION_KIND_SEND_SIGNAL, stage=stage.name, signal=stage.kind.signal
            )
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
            yield SuggestedAction(kind=wire.ACTION_KIND_RERUN_FAILED)
            if is_worth_skipping:
                yield on_stage(wire.ACTION_KIND_SKIP)
            if stage.kind.runs_handler:
                yield SuggestedAction(kind=wire.ACTION_KIND_READ_LOGS)

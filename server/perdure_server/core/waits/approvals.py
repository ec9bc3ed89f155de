"""Applies a person's decision to a stage that is waiting for approval."""

import json
from datetime import UTC, datetime
from itertools import islice

from perdure._shared import limits, truncation, validation
from perdure._shared.enums import ErrorCode, StageStatus
from perdure._shared.errors import Conflict, InvalidRequest, NotFound
from perdure.v1 import run_pb2
from perdure.v1.worker_service_pb2 import Failure
from perdure_server.core.attempts import failures
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import progress
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.runs import timers

_NAMES_SHOWN = 5


def decide(run: Run, stage_name: str, by: str, comment: str, ctx: DecisionContext, *, approved: bool) -> bool:
    """Approve or reject a stage. A repeated decision does nothing and gives False. The opposite is a `Conflict`."""
    validation.check_text(by, "by")
    validation.check_size(
        truncation.size_of(comment), limits.COMMENT_BYTES, "comment" if approved else "reason"
    )
    if not approved and not comment.strip():
        raise InvalidRequest("reason must not be blank")

    stage = _stage_named(run, stage_name)
    if stage.in_workflow and stage.status.is_terminal:
        _refuse_if_repeated(run, stage.name)
    if stage.approval is not None and stage.approval.decision is not None:
        if run_pb2.Decision.FromString(stage.approval.decision).approved != approved:
            raise Conflict(f"stage {stage.name!r} was already {'rejected' if approved else 'approved'}")
        return False

    # A timeout that has passed wins over the decision, even if its timer has not fired yet.
    timers.wake(run, stage, ctx)
    if stage.status is not StageStatus.WAITING_FOR_APPROVAL:
        raise Conflict(f"stage {stage.name!r} is not waiting for approval: it is {stage.status}")

    at = datetime.fromtimestamp(ctx.now, UTC)
    assert stage.approval is not None
    stage.approval.decision = run_pb2.Decision(
        approved=approved, by=by, comment=comment, decided_at=at
    ).SerializeToString()
    if approved:
        output = {"approved": True, "by": by or None, "at": at.isoformat(), "comment": comment or None}
        progress.complete(run, stage, json.dumps(output, ensure_ascii=False), ctx)
    else:
        rejection = Failure(code=ErrorCode.BUSINESS_REJECTED, message=comment)
        progress.fail(run, stage, failures.stored(rejection), ctx)
    return True


def refuse_if_rerun_since(run: Run, stage_name: str, began_at_micros: int) -> None:
    """Raise `Conflict` if the stage's `began_at` is not the time that the caller saw, which means it was rerun."""
    if round((run.stage_named(stage_name).began_at or 0) * 1e6) != began_at_micros:
        raise Conflict(
            f"stage {stage_name!r} has been asked again or rerun since you looked, so look at it again"
        )


def _stage_named(run: Run, name: str) -> Stage:
    try:
        return run.stage_named(name)
    except NotFound as error:
        waiting = (
            each.name for each in run.stages.values() if each.status is StageStatus.WAITING_FOR_APPROVAL
        )
        if names := ", ".join(map(repr, islice(waiting, _NAMES_SHOWN))):
            raise NotFound(f"{error}; it is waiting for approval at {names}") from None
        raise


def _refuse_if_repeated(run: Run, name: str) -> None:
    """Raise `Conflict` if an approval with the same base name is waiting, such as `review#2` for `review`.

    The caller probably means the waiting approval, so the decision must not be ignored as a repeat of the old one.
    """
    base_name = name.partition("#")[0]
    for stage in run.stages.values():
        if stage.status is StageStatus.WAITING_FOR_APPROVAL and stage.name.partition("#")[0] == base_name:
            raise Conflict(f"stage {name!r} is over; the workflow is now waiting at {stage.name!r}")

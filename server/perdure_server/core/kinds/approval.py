"""A stage that waits for a person to approve or reject it. `waits/approvals.py` takes the decision.

A handler can ask for an approval too, so `HandlerKind` uses the functions here, and the question and the
decision are kept in `Stage.approval`.
"""

from dataclasses import dataclass

from perdure._shared import limits, truncation
from perdure._shared.enums import ErrorCode, StageStatus
from perdure.v1 import pipeline_pb2
from perdure.v1.worker_service_pb2 import Failure
from perdure.v1.workflow_pb2 import STEP_KIND_APPROVAL
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import transitions
from perdure_server.core.kinds import timeouts
from perdure_server.core.model.kind import Formatter, Kind
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Approval, Stage


@dataclass(slots=True)
class ApprovalKind(Kind):
    tag = "approval"
    step_kind = STEP_KIND_APPROVAL

    @classmethod
    def validate(cls, definition: pipeline_pb2.Stage) -> None:
        timeouts.validate(definition.approval)

    @classmethod
    def step_target(cls, definition: pipeline_pb2.Stage) -> str:
        return definition.name

    def begin(self, run: Run, stage: Stage, ctx: DecisionContext) -> None:
        ask(run, stage, stage.definition().approval, ctx)

    def wake(self, stage: Stage) -> Failure:
        return timeout_failure()

    def describe(self, run: Run, stage: Stage, formatter: Formatter) -> str:
        return describe_wait(stage, formatter)


def ask(run: Run, stage: Stage, request: pipeline_pb2.Approval, ctx: DecisionContext) -> None:
    """Make the stage wait for a decision."""
    stage.approval = Approval(truncation.cut(request.message, limits.COMMENT_BYTES).encode())
    timeouts.start(stage, request, ctx.now)
    transitions.move(run, stage, StageStatus.WAITING_FOR_APPROVAL, ctx)


def timeout_failure() -> Failure:
    """Return the failure of an approval that timed out. Its details distinguish it from an attempt's timeout."""
    return Failure(
        code=ErrorCode.TIMEOUT,
        message="nobody decided before the approval's timeout",
        details_json='{"waited_for": "approval"}',
    )


def describe_wait(stage: Stage, formatter: Formatter) -> str:
    sentence = f"waiting for approval{timeouts.describe(stage, formatter)}"
    question = formatter.user_text(stage.approval.message.decode()) if stage.approval else ""
    return f"{sentence}: {question}" if question else sentence

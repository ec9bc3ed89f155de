"""A stage whose handler is a workflow. `core/workflows/` has the rules for its turns and its history.

A definition does not say whether its handler is a workflow. Only the worker knows, so a stage starts as
`HandlerKind` and becomes this kind at its first turn. It then stays this kind, even through a rerun.
"""

from dataclasses import dataclass
from operator import attrgetter
from typing import ClassVar

from perdure._shared.enums import ErrorCode, StageStatus
from perdure.v1.worker_service_pb2 import Failure
from perdure_server.core.decision import DecisionContext
from perdure_server.core.kinds.handler import HandlerKind
from perdure_server.core.model.kind import Formatter
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.model.workflow import Restart

_handler_state = attrgetter(*HandlerKind.stored_fields)


@dataclass(slots=True)
class WorkflowKind(HandlerKind):
    """The state that outlasts a history. `Stage.workflow` has the state of the current history."""

    tag = "workflow"
    stored_fields: ClassVar[tuple[str, ...]] = (
        *HandlerKind.stored_fields,
        "continuations",
        "is_continuing",
        "log_checkpoint",
        "logs_trimmed_to",
    )
    is_workflow = True

    # How often the workflow has continued as new.
    continuations: int = 0
    # The workflow has just continued as new, and has no history until its next turn begins one.
    is_continuing: bool = False
    # The run's next stage position and next log id, noted every few continuations. The next time that they are noted,
    # the log lines before this point are deleted. See `workflows/continue_as_new.py`.
    log_checkpoint: tuple[int, str] | None = None
    # The log lines of the workflow's deleted steps are gone up to this stage position.
    logs_trimmed_to: int = 0

    @classmethod
    def adopt(cls, stage: Stage) -> "WorkflowKind":
        """Make a handler's stage a workflow, unless it is one already, and return its state."""
        if not isinstance(stage.kind, cls):
            stage.kind = cls(*_handler_state(stage.kind))
        return cls.of(stage)

    def wake(self, stage: Stage) -> Failure:
        if stage.status is StageStatus.WAITING_FOR_APPROVAL:
            return HandlerKind.wake(self, stage)
        return Failure(code=ErrorCode.TIMEOUT, message="the workflow did not finish within its timeout")

    def reset(self, run: Run, stage: Stage, ctx: DecisionContext) -> None:
        HandlerKind.reset(self, run, stage, ctx)
        self.is_continuing = False

    def _describe_next_attempt(self, stage: Stage, formatter: Formatter) -> str:
        if stage.workflow is not None and stage.workflow.restart is Restart.CONTINUE:
            return f"its steps have stopped, and it runs again at {formatter.time(stage.due_at)}"
        return HandlerKind._describe_next_attempt(self, stage, formatter)


def is_live(stage: Stage) -> bool:
    """Return whether a stage is an open workflow whose code has run, and so may have work to compensate for."""
    kind = stage.kind
    has_run = isinstance(kind, WorkflowKind) and (stage.workflow is not None or kind.is_continuing)
    return has_run and not stage.status.is_terminal

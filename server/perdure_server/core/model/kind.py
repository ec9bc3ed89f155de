"""The interface of a kind of stage. The kinds themselves are in `core/kinds/`."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

if TYPE_CHECKING:
    from perdure.v1 import pipeline_pb2, run_pb2
    from perdure.v1.worker_service_pb2 import Failure
    from perdure_server.core.decision import DecisionContext
    from perdure_server.core.model.run import Run
    from perdure_server.core.model.stage import Stage


class Formatter(Protocol):
    """Formats values for the sentence that says why a stage is waiting. A view supplies it."""

    def time(self, seconds: float | None) -> str:
        """Return a time as people read it."""

    def user_text(self, text: str) -> str:
        """Return a user's text on one short line, with the run's secrets masked."""


@dataclass(slots=True)
class Kind:
    """What a stage does once its dependencies have ended.

    Each stage has an instance of its own, whose fields are the state that only this kind of stage needs.
    """

    # The kind's name in a stage's row, and the fields that the row stores, in order. Both are part of the
    # stored format: see `store/row_format.py`.
    tag: ClassVar[str]
    stored_fields: ClassVar[tuple[str, ...]] = ()
    # The `StepKind` that a workflow's history gives a step of this kind, or 0 if workflows cannot await one.
    step_kind: ClassVar[int] = 0
    # Whether workers lease the stage. The server ends a stage of any other kind by itself.
    runs_handler: ClassVar[bool] = False
    is_workflow: ClassVar[bool] = False
    takes_input: ClassVar[bool] = False

    @property
    def outlasts_stop(self) -> bool:
        """Whether a workflow that is being stopped must learn this step's outcome before its code is cancelled."""
        return False

    @classmethod
    def of(cls, stage: Stage) -> Self:
        """Return the state of a stage that the caller knows to be of this kind."""
        assert isinstance(stage.kind, cls)
        return stage.kind

    @classmethod
    def validate(cls, definition: pipeline_pb2.Stage) -> None:
        """Raise `InvalidRequest` if the fields that are particular to this kind are invalid."""

    @classmethod
    def initial_state(cls, definition: pipeline_pb2.Stage) -> tuple[Any, ...]:
        """Return the constructor's arguments for a new stage with this definition."""
        return ()

    @classmethod
    def step_target(cls, definition: pipeline_pb2.Stage) -> str:
        """Return the name by which a replay checks that workflow code asks for the same step again."""
        return ""

    @abstractmethod
    def begin(self, run: Run, stage: Stage, ctx: DecisionContext) -> None:
        """Give the stage its first status, or end it at once. The caller then advances the graph."""

    @abstractmethod
    def wake(self, stage: Stage) -> Failure | None:
        """Return the failure with which the stage ends at its deadline, or None if it completes then."""

    @abstractmethod
    def describe(self, run: Run, stage: Stage, formatter: Formatter) -> str:
        """Say why the stage is waiting, when that is for a timer, a signal or a person."""

    def reset(self, run: Run, stage: Stage, ctx: DecisionContext) -> None:
        """Undo what the stage has done to this state, because a rerun is making it PENDING again."""

    def cancel(self, run: Run, stage: Stage, ctx: DecisionContext) -> None:
        """Let go of what the stage is waiting for, because it is being cancelled."""

    def withdraw(self, run: Run, stage: Stage, ctx: DecisionContext) -> None:
        """Try to take back what a step that `outlasts_stop` has asked for, because its workflow is being stopped."""

    def index(self, run: Run, stage: Stage) -> None:
        """Add a stage that was read from its row to the run's in-memory indexes that this kind uses."""

    def fill_view(self, view: run_pb2.StageView) -> None:
        """Set the fields of the stage's view that show this state."""

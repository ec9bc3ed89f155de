"""A stage that completes after a fixed time."""

from dataclasses import dataclass

from perdure._shared import validation
from perdure._shared.enums import StageStatus
from perdure.v1 import pipeline_pb2
from perdure.v1.workflow_pb2 import STEP_KIND_SLEEP
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import transitions
from perdure_server.core.model.kind import Formatter, Kind
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage


@dataclass(slots=True)
class SleepKind(Kind):
    tag = "sleep"
    step_kind = STEP_KIND_SLEEP

    @classmethod
    def validate(cls, definition: pipeline_pb2.Stage) -> None:
        validation.check_seconds(definition.sleep_seconds, "sleep", zero_allowed=True)

    def begin(self, run: Run, stage: Stage, ctx: DecisionContext) -> None:
        stage.deadline = ctx.now + stage.definition().sleep_seconds
        transitions.move(run, stage, StageStatus.SLEEPING, ctx)

    def wake(self, stage: Stage) -> None:
        return None

    def describe(self, run: Run, stage: Stage, formatter: Formatter) -> str:
        return f"sleeping until {formatter.time(stage.deadline)}"

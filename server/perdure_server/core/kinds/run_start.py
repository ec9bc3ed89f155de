"""A workflow's step that starts a separate run, and whose output is that run's id."""

from dataclasses import dataclass
from typing import NoReturn

from perdure.v1.workflow_pb2 import STEP_KIND_START
from perdure_server.core.decision import DecisionContext
from perdure_server.core.model.kind import Formatter, Kind
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage


@dataclass(slots=True)
class RunStartKind(Kind):
    """A step that starts a run. It ends in the same decision that adds it, and so never waits.

    The pipeline to start is not stored. It is only in the result of the turn that asks for the step, so
    `workflows/steps.py` starts the run while it applies that result. A start that has a key or an idempotency key
    depends on other runs, and is a `RunRequestKind` instead.
    """

    tag = "run_start"
    step_kind = STEP_KIND_START

    def begin(self, run: Run, stage: Stage, ctx: DecisionContext) -> NoReturn:
        raise AssertionError(f"step {stage.name!r} starts a run, so it cannot begin after its turn")

    def wake(self, stage: Stage) -> NoReturn:
        raise AssertionError(f"step {stage.name!r} starts a run, so it has no deadline")

    def describe(self, run: Run, stage: Stage, formatter: Formatter) -> str:
        return ""

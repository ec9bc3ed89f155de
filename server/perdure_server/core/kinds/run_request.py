"""A workflow's step that makes a request of another run or of an entity. `coordination/requests.py` sends it."""

from dataclasses import dataclass
from typing import NoReturn

from perdure._shared import run_requests
from perdure._shared.enums import StageStatus
from perdure.v1 import pipeline_pb2
from perdure.v1.workflow_pb2 import STEP_KIND_REQUEST
from perdure_server.core.attempts import heartbeat_data
from perdure_server.core.changes import Watch
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import transitions
from perdure_server.core.model.kind import Formatter, Kind
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage


@dataclass(slots=True)
class RunRequestKind(Kind):
    """The step is SUSPENDED until its run's follow-up has sent the request, and then until any answer has come."""

    tag = "run_request"
    stored_fields = (
        "was_sent",
        "target_id",
        "number",
        "start_cost",
        "start_queue",
        "calls_entity",
        "is_to_withdraw",
    )
    step_kind = STEP_KIND_REQUEST
    takes_input = True

    was_sent: bool = False
    # The run that the step waits for, and the number of its call there, or 0 if it waits for that run's end.
    target_id: str | None = None
    number: int = 0
    # If the request is a start: the cost of starting its pipeline (see `costs.py`), and its key's admission queue.
    start_cost: int = 0
    start_queue: str | None = None
    # The request that was sent is a call of an entity, and the run's follow-up is to withdraw it if it can.
    calls_entity: bool = False
    is_to_withdraw: bool = False

    @property
    def outlasts_stop(self) -> bool:
        return self.calls_entity

    @property
    def is_due(self) -> bool:
        """Whether the run's follow-up has to send or to withdraw the request, if the step is still open."""
        return self.is_to_withdraw or not self.was_sent

    @classmethod
    def validate(cls, definition: pipeline_pb2.Stage) -> None:
        run_requests.check(definition.run_request)

    @classmethod
    def step_target(cls, definition: pipeline_pb2.Stage) -> str:
        return run_requests.describe(definition.run_request)

    def watch(self, run: Run, stage: Stage) -> Watch | None:
        """Return what the step is waiting for, if it has sent its request and is still open."""
        if self.target_id is None or stage.status is not StageStatus.SUSPENDED:
            return None
        return Watch(self.target_id, self.number, run.id, stage.position)

    def begin(self, run: Run, stage: Stage, ctx: DecisionContext) -> None:
        transitions.move(run, stage, StageStatus.SUSPENDED, ctx)
        self.index(run, stage)
        ctx.follow_up(run)

    def wake(self, stage: Stage) -> NoReturn:
        raise AssertionError(f"step {stage.name!r} is a request to another run, so it has no deadline")

    def describe(self, run: Run, stage: Stage, formatter: Formatter) -> str:
        if self.target_id is None:
            return "the server is about to send its request"
        request = stage.definition().run_request
        if self.number:
            return f"waiting for run {self.target_id} to answer call {request.call.name!r}"
        if not request.HasField("call_entity"):
            return f"waiting for the result of run {self.target_id}"
        call = request.call_entity
        entity = f"{call.entity.name} {formatter.user_text(call.entity.key)!r}"
        return f"waiting for call {run_requests.method_of(call)!r} of {entity}, which is run {self.target_id}"

    def cancel(self, run: Run, stage: Stage, ctx: DecisionContext) -> None:
        if self._stop_watching(run, stage, ctx) and not run_requests.only_reads(
            stage.definition().run_request
        ):
            message = f"the step was cancelled, but its call may still take effect in run {self.target_id}"
            heartbeat_data.warn(run, stage, message, ctx)

    def withdraw(self, run: Run, stage: Stage, ctx: DecisionContext) -> None:
        self.is_to_withdraw = True
        self.index(run, stage)
        ctx.touch(run, stage)
        ctx.follow_up(run)

    def _stop_watching(self, run: Run, stage: Stage, ctx: DecisionContext) -> bool:
        """Return whether the step was waiting for the other run."""
        if watch := self.watch(run, stage):
            ctx.set_watch(watch, exists=False)
        return watch is not None

    def reset(self, run: Run, stage: Stage, ctx: DecisionContext) -> None:
        self._stop_watching(run, stage, ctx)
        self.was_sent, self.target_id, self.number = False, None, 0
        self.calls_entity = self.is_to_withdraw = False

    def index(self, run: Run, stage: Stage) -> None:
        if stage.status is StageStatus.SUSPENDED:
            if self.was_sent:
                run.run_waits.add(stage.position)
            if self.is_due:
                run.due_requests.add(stage.position)

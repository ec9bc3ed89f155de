"""A stage that a worker leases, to run a handler. `core/attempts/` has the rules for each attempt."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import ClassVar

from perdure._shared import validation
from perdure._shared.enums import ErrorCode, StageStatus
from perdure.v1 import pipeline_pb2, run_pb2
from perdure.v1.worker_service_pb2 import Failure
from perdure.v1.workflow_pb2 import STEP_KIND_HANDLER
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import fair_queue, transitions
from perdure_server.core.kinds import approval
from perdure_server.core.model.kind import Formatter, Kind
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage


@dataclass(slots=True)
class HandlerKind(Kind):
    tag = "handler"
    stored_fields: ClassVar[tuple[str, ...]] = (
        "retry_count",
        "retries_in_a_row",
        "max_retries",
        "loss_count",
        "poll_count",
        "poll_started_at",
    )
    step_kind = STEP_KIND_HANDLER
    runs_handler = True
    takes_input = True

    retry_count: int = 0
    # The retries that count against `max_retries`. Each successful fetch of a poll sets this back to 0.
    retries_in_a_row: int = 0
    # The limit that applied to the latest retry. Only views read it.
    max_retries: int = 0
    # How many leases have expired since the stage's last accepted turn, fetch of a poll, or rerun. Expired leases don't
    # count as retries.
    loss_count: int = 0
    # For a stage with the `Poll` option: how many fetches have succeeded, and when the first one began.
    poll_count: int = 0
    poll_started_at: float | None = None

    @classmethod
    def validate(cls, definition: pipeline_pb2.Stage) -> None:
        validation.check_name(definition.handler, "handler")

    @classmethod
    def step_target(cls, definition: pipeline_pb2.Stage) -> str:
        return definition.handler

    def begin(self, run: Run, stage: Stage, ctx: DecisionContext) -> None:
        transitions.move(run, stage, StageStatus.READY, ctx)

    def wake(self, stage: Stage) -> Failure:
        if stage.status is StageStatus.WAITING_FOR_APPROVAL:
            return approval.timeout_failure()
        message = f"the poll's condition was not met before its timeout, in {self.poll_count} fetches"
        return Failure(code=ErrorCode.TIMEOUT, message=message)

    def describe(self, run: Run, stage: Stage, formatter: Formatter) -> str:
        if stage.status is StageStatus.WAITING_FOR_APPROVAL:
            return approval.describe_wait(stage, formatter)
        if stage.due_at == stage.deadline:
            return f"{'it' if self.is_workflow else 'its poll'} times out at {formatter.time(stage.deadline)}"

        sentence = self._describe_next_attempt(stage, formatter)
        return f"{sentence}, if the run has been resumed" if run.paused else sentence

    def reset(self, run: Run, stage: Stage, ctx: DecisionContext) -> None:
        self.retry_count = self.retries_in_a_row = self.loss_count = self.poll_count = 0
        self.poll_started_at = None

    def index(self, run: Run, stage: Stage) -> None:
        if stage.status is StageStatus.READY and stage.lease is None:
            fair_queue.index(run, stage)

    def fill_view(self, view: run_pb2.StageView) -> None:
        view.retry_count, view.poll_count, view.workflow = self.retry_count, self.poll_count, self.is_workflow
        if self.poll_started_at is not None:
            view.poll_started_at.FromDatetime(datetime.fromtimestamp(self.poll_started_at, UTC))

    def _describe_next_attempt(self, stage: Stage, formatter: Formatter) -> str:
        time = formatter.time(stage.due_at)
        if stage.status is StageStatus.SLEEPING:
            return f"poll {self.poll_count + 1} at {time}, timing out at {formatter.time(stage.deadline)}"
        if stage.lease is not None:
            return f"its lease was lost {self.loss_count} times; it runs again at {time}"
        return f"retry {self.retries_in_a_row} of {self.max_retries} at {time}"

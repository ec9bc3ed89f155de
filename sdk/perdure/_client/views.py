"""The read-only views of runs, logs and workers that a client returns. Secrets read "[REDACTED]", and times are UTC."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import UTC, datetime
from typing import Any

from perdure._client.wire_enums import member_of, name_of
from perdure._shared.enums import AttemptOutcome, Disposition, ErrorCode, RunStatus, StageStatus
from perdure.v1 import log_service_pb2, run_pb2, run_service_pb2


@dataclass(frozen=True)
class ErrorView:
    """A recorded failure. `code` is an `ErrorCode`, or the string that a handler chose."""

    code: str
    message: str
    disposition: Disposition
    traceback: str | None
    details: Any


@dataclass(frozen=True)
class AttemptView:
    """One attempt of a stage. `outcome` and `ended_at` are None while the attempt runs."""

    number: int
    execution_id: str
    worker: str
    started_at: datetime
    ended_at: datetime | None
    outcome: AttemptOutcome | None
    error: ErrorView | None


@dataclass(frozen=True)
class DecisionView:
    """A person's decision on an approval. If `approved`, it may have a `comment`. If not, it has a `reason`."""

    approved: bool
    by: str | None
    at: datetime
    comment: str | None
    reason: str | None


@dataclass(frozen=True)
class SignalView:
    """A signal that no code has read. A payload over 1 KiB is not shown.

    If a workflow has set the signal aside as invalid, `reason` says why, and no wait will receive the signal.
    `is_call` says that the signal is a call, whose sender waits for an answer.
    """

    name: str
    id: str | None
    sent_at: datetime
    payload: Any
    reason: str | None = None
    is_call: bool = False


@dataclass(frozen=True)
class StageView:
    """The state of a stage.

    `waiting_on` says why the stage has not ended. `error` is the stage's latest error, or None if the stage has
    completed since. `earlier_decisions` are an approval's last 10 decisions from before a retry or a rerun.
    `waiting_since` is when the stage stalled, or began to wait for a signal or an approval. `began_at` is when its
    dependencies had ended.
    """

    name: str
    handler: str
    status: StageStatus
    waiting_on: str | None
    input: Any
    output: Any
    progress: Any
    attempts: list[AttemptView]
    retry_count: int
    next_retry_at: datetime | None
    error: ErrorView | None
    labels: Mapping[str, str]
    is_event: bool
    is_workflow: bool
    appended_by: str | None
    approval_message: str | None
    decision: DecisionView | None
    signal: str | None
    poll_count: int
    poll_started_at: datetime | None
    deadline: datetime | None
    created_at: datetime
    ended_at: datetime | None
    _: KW_ONLY
    earlier_decisions: Sequence[DecisionView] = ()
    waiting_since: datetime | None = None
    began_at: datetime | None = None


@dataclass(frozen=True)
class RunSummary:
    """A run without its stages, as `Client.runs` lists it.

    `failed_stage` is the first stage that failed with no retry left, and `error` is that stage's error. `version`
    can be passed as `seen_version` to the methods of `Run`.

    `method` is set if the run is a call of the entity `name`. `waiting_behind` is the id of the run that has the key
    for which this run waits. `successor` is the id of the run that got the signals which this run had left unread.
    """

    id: str
    name: str
    status: RunStatus
    waiting_on: str | None
    labels: Mapping[str, str]
    idempotency_key: str | None
    created_at: datetime
    ended_at: datetime | None
    failed_stage: str | None
    error: ErrorView | None
    stage_count: int
    open_stage_count: int
    unread_signal_count: int
    schedule: str | None
    scheduled_for: datetime | None
    version: int
    _: KW_ONLY
    key: str | None = None
    method: str | None = None
    is_waiting_for_turn: bool = False
    waiting_behind: str | None = None
    successor: str | None = None

    @property
    def is_terminal(self) -> bool:
        """Whether the run has ended."""
        return self.status.is_terminal if self.status.is_known else self.ended_at is not None


@dataclass(frozen=True)
class RunView(RunSummary):
    """A run with its context, its stages by name in order of creation, and its first 100 unread signals."""

    values: Mapping[str, Any]
    stages: Mapping[str, StageView]
    unread_signals: list[SignalView]


@dataclass(frozen=True)
class RerunPreview:
    """What a rerun would do. Each list contains at most 500 stage names, and its count gives the full number.

    - `reset` stages run again.
    - `removed` stages are deleted, because the stage that appended them runs again.
    - `resumed` workflows go on from a point in their history, and keep the steps before that point.
    - `completed` lists the reset and removed stages that have completed, whose effects may happen again.

    Pass `version` to `Run.rerun` as `seen_version`, to be sure that the preview is still accurate.
    """

    reset: list[str]
    reset_count: int
    removed: list[str]
    removed_count: int
    resumed: list[str]
    resumed_count: int
    completed: list[str]
    completed_count: int
    version: int


@dataclass(frozen=True)
class LogEntry:
    """A log line. `level` is a name, such as "INFO". `run_id`, `stage` and `attempt` are None outside a run."""

    time: datetime
    level: str
    message: str
    labels: Mapping[str, str]
    run_id: str | None
    stage: str | None
    attempt: int | None


@dataclass(frozen=True)
class WorkerView:
    """A worker that is asking for work.

    `sdk` is the worker's SDK and its release, such as "go/0.1.0". It is empty for a worker of the first release.
    `clashes` has the handlers whose names another service uses for different functions, each with this worker's
    function.
    """

    id: str
    handlers: list[str]
    last_seen_at: datetime
    sdk: str = ""
    queues: list[str] = field(default_factory=list)
    clashes: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class VersionView:
    """One version of a workflow. It `can_be_deleted` if it has no open run, and no worker would begin one on it."""

    workflow: str
    version: int
    open_runs: int
    workers: int
    can_be_deleted: bool


def run_status(number: int) -> RunStatus:
    return member_of(RunStatus, run_pb2.RunStatus, number)


def error_view(error: run_pb2.Error) -> ErrorView:
    return ErrorView(
        code=ErrorCode.__members__.get(error.code, error.code),
        message=error.message,
        disposition=member_of(Disposition, run_pb2.Disposition, error.disposition),
        traceback=error.traceback or None,
        details=_payload(error.details_json),
    )


def run_summary(run: run_pb2.RunSummary) -> RunSummary:
    return RunSummary(
        id=run.id,
        name=run.name,
        status=run_status(run.status),
        waiting_on=run.waiting_on or None,
        labels=dict(sorted(run.labels.items())),
        idempotency_key=run.idempotency_key or None,
        created_at=run.created_at.ToDatetime(UTC),
        ended_at=_time(run, "ended_at"),
        failed_stage=run.failed_stage or None,
        error=_error(run),
        stage_count=run.stage_count,
        open_stage_count=run.open_stage_count,
        unread_signal_count=run.unread_signal_count,
        schedule=run.schedule or None,
        scheduled_for=_time(run, "scheduled_for"),
        version=run.version,
        key=run.key or None,
        method=run.method or None,
        is_waiting_for_turn=run.waiting_for_turn,
        waiting_behind=run.waiting_behind or None,
        successor=run.successor or None,
    )


def run_view(first_page: run_service_pb2.GetRunResponse, stages: list[run_pb2.StageView]) -> RunView:
    return RunView(
        **vars(run_summary(first_page.run)),
        values={key: _payload(text) for key, text in sorted(first_page.values_json.items())},
        stages={stage.name: _stage_view(stage) for stage in stages},
        unread_signals=[
            SignalView(
                each.name,
                each.id or None,
                each.sent_at.ToDatetime(UTC),
                _payload(each.payload_json),
                each.reason or None,
                each.call,
            )
            for each in first_page.unread_signals
        ],
    )


def rerun_preview(reply: run_service_pb2.PreviewRerunResponse) -> RerunPreview:
    return RerunPreview(
        reset=list(reply.reset),
        reset_count=reply.reset_count,
        removed=list(reply.removed),
        removed_count=reply.removed_count,
        resumed=list(reply.resumed),
        resumed_count=reply.resumed_count,
        completed=list(reply.completed),
        completed_count=reply.completed_count,
        version=reply.version,
    )


def log_entry(entry: log_service_pb2.LogEntry) -> LogEntry:
    return LogEntry(
        time=entry.time.ToDatetime(UTC),
        level=name_of(run_pb2.LogLevel, entry.level),
        message=entry.message,
        labels=dict(sorted(entry.labels.items())),
        run_id=entry.run_id or None,
        stage=entry.stage or None,
        attempt=entry.attempt or None,
    )


def worker_view(worker: run_service_pb2.WorkerView) -> WorkerView:
    return WorkerView(
        worker.id,
        list(worker.handlers),
        worker.last_seen_at.ToDatetime(UTC),
        worker.sdk,
        list(worker.queues),
        dict(worker.clashes),
    )


def _stage_view(stage: run_pb2.StageView) -> StageView:
    return StageView(
        name=stage.name,
        handler=stage.handler,
        status=member_of(StageStatus, run_pb2.StageStatus, stage.status),
        waiting_on=stage.waiting_on or None,
        input=_payload(stage.input_json),
        output=_payload(stage.output_json),
        progress=_payload(stage.progress_json),
        attempts=[_attempt_view(attempt) for attempt in stage.attempts],
        retry_count=stage.retry_count,
        next_retry_at=_time(stage, "next_retry_at"),
        error=_error(stage),
        labels=dict(sorted(stage.labels.items())),
        is_event=stage.event,
        is_workflow=stage.workflow,
        appended_by=stage.appended_by or None,
        approval_message=stage.approval_message or None,
        decision=_decision_view(stage.decision) if stage.HasField("decision") else None,
        signal=stage.signal or None,
        poll_count=stage.poll_count,
        poll_started_at=_time(stage, "poll_started_at"),
        deadline=_time(stage, "deadline"),
        created_at=stage.created_at.ToDatetime(UTC),
        ended_at=_time(stage, "ended_at"),
        earlier_decisions=tuple(map(_decision_view, stage.earlier_decisions)),
        waiting_since=_time(stage, "waiting_since"),
        began_at=_time(stage, "began_at"),
    )


def _decision_view(decision: run_pb2.Decision) -> DecisionView:
    comment, reason = (decision.comment or None, None) if decision.approved else (None, decision.comment)
    return DecisionView(
        decision.approved, decision.by or None, decision.decided_at.ToDatetime(UTC), comment, reason
    )


def _attempt_view(attempt: run_pb2.Attempt) -> AttemptView:
    return AttemptView(
        number=attempt.number,
        execution_id=attempt.execution_id,
        worker=attempt.worker_id,
        started_at=attempt.started_at.ToDatetime(UTC),
        ended_at=_time(attempt, "ended_at"),
        outcome=member_of(AttemptOutcome, run_pb2.AttemptOutcome, attempt.outcome)
        if attempt.outcome
        else None,
        error=_error(attempt),
    )


def _payload(text: str) -> Any:
    try:
        return json.loads(text or "null")
    except ValueError:
        # Another language can store an integer too long for Python to parse. The view then shows the raw JSON.
        return text


def _time(message: Any, field: str) -> datetime | None:
    return getattr(message, field).ToDatetime(UTC) if message.HasField(field) else None


def _error(message: Any) -> ErrorView | None:
    return error_view(message.error) if message.HasField("error") else None

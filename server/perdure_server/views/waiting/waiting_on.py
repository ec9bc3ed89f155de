"""Says, in one sentence, why a stage or a run has not ended."""

from collections.abc import Sequence
from datetime import UTC, datetime

import sqlalchemy as sa

from perdure._shared.enums import RunStatus, StageStatus
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage, StopReason
from perdure_server.core.model.workflow import Restart
from perdure_server.core.policies.rules import split_limiter
from perdure_server.store import bulk, row_format, tables
from perdure_server.views.masking.masker import Masker
from perdure_server.views.reader import ViewReader
from perdure_server.views.waiting import policy_holds, urgency
from perdure_server.views.waiting.awaited import Awaited, awaited_by
from perdure_server.wording import shortened

_QUESTION_LENGTH = 200
_STALL_LENGTH = 500
_ACTIVE = [
    status.value for status in StageStatus if not status.is_terminal and status is not StageStatus.PENDING
]
_PAUSED = "the run is paused; resume it to go on"
_BEFORE_RESTART = {
    Restart.RETRY: ", before its retry",
    Restart.CONTINUE: ", before it continues as new",
    Restart.RERUN: ", before the rerun",
}
_AFTER_STOP: dict[StopReason | None, str] = {
    StopReason.FAIL: "; it has timed out or failed, and its code may first compensate",
    StopReason.SKIP: "; it is being skipped, and its code may first compensate",
    StopReason.RERUN: "; it is being rerun, and its code may first compensate",
}
_column = tables.stages.c

_IS_UNSERVED = _column.queued_at.is_not(None) & _column.handler.not_in(sa.bindparam("served", expanding=True))
_TIER = sa.case(
    (_IS_UNSERVED, urgency.TIER[urgency.Obstacle.UNSERVED]),
    else_=sa.case({status: urgency.TIER[StageStatus(status)] for status in _ACTIVE}, value=_column.status),
)
_MOST_URGENT_STAGE = (
    sa.select(tables.stages)
    .where(_column.run_id == sa.bindparam("run_id"), _column.status.in_(_ACTIVE))
    .order_by(_TIER, _column.position)
    .limit(1)
)


class WaitExplainer:
    """The sentences for some stages of one run."""

    def __init__(self, reader: ViewReader, run: Run, stages: Sequence[Stage], masker: Masker) -> None:
        self._reader = reader
        self._run = run
        self._masker = masker
        self._reasons: dict[str, str | None] = {}
        self._awaited = awaited_by(reader, run, stages)

    def of(self, stage: Stage) -> str:
        if stage.status is StageStatus.PENDING and stage.stop_reason is not None:
            return "waiting for workflows to compensate, before the rerun"

        sentence = self._by_status(stage)
        if stage.is_workflow and not stage.status.is_terminal:
            sentence += _why_stopping(stage)
            if error := _background_error(stage, self._masker):
                sentence += f"; {error}"
        return sentence

    def _by_status(self, stage: Stage) -> str:
        lease = stage.lease
        match stage.status:
            case StageStatus.PENDING:
                return _waiting_for(self._awaited[stage.position], "stage")
            case StageStatus.READY if self._run.paused:
                return _PAUSED
            case StageStatus.READY if stage.limiter and (held := self._held(stage.limiter)):
                return held
            case StageStatus.READY if stage.handler in self._reader.served:
                return (
                    f"waiting for a free worker that serves handler {stage.handler!r}{self._blocker(stage)}"
                )
            case StageStatus.READY:
                return f"no worker serves handler {stage.handler!r}"
            case StageStatus.RUNNING if lease is not None:
                return f"running on worker {lease.worker_id!r}, leased until {self.time(lease.expires_at)}"
            case StageStatus.SLEEPING if stage.deadline is None:
                return f"the run's start is delayed until {self.time(stage.due_at)}"
            case (
                StageStatus.SLEEPING
                | StageStatus.RETRY_SCHEDULED
                | StageStatus.WAITING_FOR_APPROVAL
                | StageStatus.WAITING_FOR_SIGNAL
            ):
                return stage.kind.describe(self._run, stage, self)
            case StageStatus.SUSPENDED if stage.position in self._awaited:
                return _waiting_for(self._awaited[stage.position], "its step")
            case StageStatus.SUSPENDED if stage.workflow and stage.workflow.restart:
                return "waiting for other workflows to compensate"
            case StageStatus.SUSPENDED:
                return "its code awaits something that no step will bring, so only a cancel can end it"
            case StageStatus.STALLED:
                error = self._masker.error(stage.error)
                why = _one_line(error.message if error else "", _STALL_LENGTH)
                return (
                    f"stalled until matching code is deployed (next try at {self.time(stage.due_at)}): {why}"
                )
            case _:
                return ""

    def _held(self, limiter: str) -> str | None:
        name, value = split_limiter(limiter)
        if limiter not in self._reasons:
            self._reasons[limiter] = policy_holds.why_held(self._reader, limiter, self.time)
        which = f" for {self._masker.text(value)!r}" if value else ""
        return self._reasons[limiter] and f"held by policy {name!r}{which}: {self._reasons[limiter]}"

    def _blocker(self, stage: Stage) -> str:
        for worker in self._reader.workers:
            if stuck := worker.blocked_by.get(stage.handler):
                return f"; handler {stuck!r} is stuck on worker {worker.worker_id!r}, and keeps slots there"
        return ""

    def user_text(self, text: str) -> str:
        return _one_line(self._masker.text(text), _QUESTION_LENGTH)

    def time(self, seconds: float | None) -> str:
        time, now = datetime.fromtimestamp(seconds or 0, UTC), datetime.fromtimestamp(self._reader.now, UTC)
        return f"{time:%H:%M:%S} UTC" if time.date() == now.date() else f"{time:%Y-%m-%d %H:%M:%S} UTC"


def _why_stopping(stage: Stage) -> str:
    """What comes after the steps that an ending workflow waits for."""
    restart = stage.workflow.restart if stage.workflow else None
    if restart is not None and stage.status is StageStatus.SUSPENDED:
        return _BEFORE_RESTART[restart]
    return _AFTER_STOP.get(stage.stop_reason, "")


def _background_error(stage: Stage, masker: Masker) -> str:
    if stage.workflow is None or not stage.workflow.background_error:
        return ""
    error = _one_line(masker.text(stage.workflow.background_error), _QUESTION_LENGTH)
    return f"one of its tasks raised, and no code has taken the error: {error}"


def _one_line(text: str, length: int) -> str:
    return shortened(" ".join(text.split()), length)


def _waiting_for(awaited: Awaited, noun: str) -> str:
    phrases = [_phrase(*each, noun) for each in awaited.first]
    if more := awaited.total - len(awaited.first):
        phrases.append(f"{more} more")

    *others, last = phrases
    return f"waiting for {', '.join(others)} and {last}" if others else f"waiting for {last}"


def _phrase(name: str, status: StageStatus, handler: str, noun: str) -> str:
    if not status.is_terminal:
        return f"{noun} {name!r}"
    if status is StageStatus.CANCELLED:
        which = f" (handler {handler!r})" if handler and handler != name else ""
        return f"{noun} {name!r}{which} to stop"
    if status is StageStatus.COMPLETED:
        return f"the stages that {name!r} appended"
    return f"the stages before {name!r}"


def of_run(reader: ViewReader, run: Run) -> str:
    """The sentence of a stage that holds the run up: for choice, one that needs a person."""
    if run.status.is_terminal:
        return ""
    if run.paused:
        return _PAUSED

    found = reader.connection.execute(_MOST_URGENT_STAGE, {"run_id": run.id, "served": list(reader.served)})
    if (row := found.first()) is None:
        return "none of its stages can begin; rerun or skip one"

    stage = row_format.to_stage(row)
    noted = _noted_workflow(reader, run)
    has_text = noted or stage.approval or stage.error or stage.limiter
    masker = Masker.of_run(reader.connection, run.id) if has_text else Masker([])
    sentence = f"stage {stage.name!r}: {WaitExplainer(reader, run, [stage], masker).of(stage)}"

    if noted is not None and noted.position != stage.position:
        note = _background_error(noted, masker) or _AFTER_STOP[noted.stop_reason].removeprefix("; ")
        sentence += f"; workflow {noted.name!r}: {note}"
    if run.status is not RunStatus.CANCELLING:
        return sentence
    if stage.step is not None and stage.step.is_protected:
        where = "in an except or finally block" if stage.step.is_cleanup else "under asyncio.shield"
        sentence += f"; that step is {where}, so only a forced cancel stops it"
    return f"cancelling; {sentence}"


def _noted_workflow(reader: ViewReader, run: Run) -> Stage | None:
    """A workflow that has more to say than which step it waits for."""
    places = [(run.id, position) for position in run.noted_workflows]
    for stage in map(row_format.to_stage, bulk.select(reader.connection, tables.stages, places)):
        is_open = not stage.status.is_terminal and not stage.removed
        if (
            is_open
            and stage.workflow
            and (stage.workflow.background_error or stage.stop_reason in _AFTER_STOP)
        ):
            return stage
    return None

"""Writes `waiting_on`: one sentence that says why a stage or a run has not ended.

This module explains what all kinds of stage share: dependencies, queues, leases and workflows. A stage that is
waiting for a timer, a person or an event is described by its own kind, in core/kinds/.
"""

from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cached_property

import sqlalchemy as sa

from perdure._shared.enums import RunStatus, StageStatus
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage, StopReason
from perdure_server.core.model.workflow import Restart
from perdure_server.core.policies.rules import split_limiter
from perdure_server.masking.masker import Masker
from perdure_server.store import bulk, row_format, tables
from perdure_server.views.reader import ViewReader
from perdure_server.views.waiting import policy_holds, routes, turns, urgency
from perdure_server.views.waiting.awaited import Awaited, awaited_by
from perdure_server.wording import shortened

_USER_TEXT_LENGTH = 200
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

_IS_UNSERVED = _column.queued_at.is_not(None) & _column.route.not_in(sa.bindparam("served", expanding=True))
_WAITS_FOR_A_RUN = (_column.status == StageStatus.SUSPENDED.value) & (_column.handler == "")
_TIER = sa.case(
    (_IS_UNSERVED, urgency.TIER[urgency.Obstacle.UNSERVED]),
    (_WAITS_FOR_A_RUN, urgency.TIER[StageStatus.WAITING_FOR_SIGNAL]),
    else_=sa.case({status: urgency.TIER[StageStatus(status)] for status in _ACTIVE}, value=_column.status),
)
_MOST_URGENT_STAGE = (
    sa.select(tables.stages)
    .where(_column.run_id == sa.bindparam("run_id"), _column.status.in_(_ACTIVE))
    .order_by(_TIER, _column.position)
    .limit(1)
)


class WaitExplainer:
    """Writes `waiting_on` for a batch of one run's stages.

    It also serves as the `Formatter` with which a stage's kind writes times and user text in its own sentence.
    """

    def __init__(
        self, reader: ViewReader, run: Run, stages: Sequence[Stage], masker: Masker | None = None
    ) -> None:
        self._reader = reader
        self._run = run
        self._given_masker = masker
        self._why_held: dict[str, str | None] = {}
        self._awaited = awaited_by(reader, run, stages)

    @cached_property
    def _masker(self) -> Masker:
        """The run's masker. It is built on first use, since most sentences quote nothing that a user wrote."""
        return self._given_masker or Masker.of_run(self._reader.connection, self._run.id)

    @cached_property
    def why_run_waits(self) -> str:
        return turns.why_waiting(self._reader, self._run, self)

    def of(self, stage: Stage) -> str:
        """Return the sentence for a stage of the batch. It is empty if the stage has ended."""
        if stage.status.is_terminal:
            return ""
        if stage.status is StageStatus.PENDING and stage.stop_reason is not None:
            return "waiting for workflows to compensate, before the rerun"

        sentence = self._by_status(stage)
        if stage.is_workflow:
            sentence += _why_stopping(stage)
            if error := self.background_error(stage):
                sentence += f"; {error}"
        return sentence

    def _by_status(self, stage: Stage) -> str:
        match stage.status:
            case StageStatus.PENDING:
                return _waiting_for(self._awaited[stage.position], "stage")
            case StageStatus.READY if self._run.paused:
                return _PAUSED
            case StageStatus.READY | StageStatus.SLEEPING if self._run.is_waiting:
                return self.why_run_waits
            case StageStatus.READY if stage.limiter and (held := self.held(stage.limiter)):
                return held
            case StageStatus.READY if self._reader.serves(stage.route):
                limiter = policy_holds.holder(self._reader, self._run, stage)
                if limiter and (held := self.held(limiter)):
                    return held
                wanted = routes.describe(stage.route)
                return f"waiting for a free worker that serves {wanted}{self._stuck_handler(stage)}"
            case StageStatus.READY:
                return routes.why_unserved(self._reader, stage.route)
            case StageStatus.RUNNING if lease := stage.lease:
                return f"running on worker {lease.worker_id!r}, leased until {self.time(lease.expires_at)}"
            case StageStatus.SLEEPING if stage.due_at == self._run.starts_at != stage.deadline:
                # The stage is sleeping because the run was started with a delay, and not because of its own timer.
                return f"the run's start is delayed until {self.time(stage.due_at)}"
            case StageStatus.SUSPENDED if stage.position in self._awaited:
                return _waiting_for(self._awaited[stage.position], "its step")
            case StageStatus.SUSPENDED if stage.workflow and stage.workflow.restart:
                return "waiting for other workflows to compensate"
            case StageStatus.SUSPENDED if stage.is_workflow:
                return "its code awaits something that no step will bring, so only a cancel can end it"
            case StageStatus.STALLED:
                error = self._masker.error(stage.error)
                why = _one_line(error.message if error else "", _STALL_LENGTH)
                return (
                    f"stalled until matching code is deployed (next try at {self.time(stage.due_at)}): {why}"
                )
            case _:
                return stage.kind.describe(self._run, stage, self)

    def held(self, limiter: str) -> str | None:
        """Return the sentence for a stage that this limiter holds back, or None if the limiter has room."""
        name, value = split_limiter(limiter)
        if limiter not in self._why_held:
            self._why_held[limiter] = policy_holds.why_held(self._reader, limiter, self.time)
        which = f" for {self._masker.text(value)!r}" if value else ""
        return self._why_held[limiter] and f"held by policy {name!r}{which}: {self._why_held[limiter]}"

    def _stuck_handler(self, stage: Stage) -> str:
        for worker in self._reader.workers:
            if stuck := worker.blocked_by.get(stage.handler):
                return f"; handler {stuck!r} is stuck on worker {worker.worker_id!r}, and keeps slots there"
        return ""

    def background_error(self, stage: Stage) -> str:
        """Describe an exception in one of a workflow's asyncio tasks that no code has awaited, if there is one."""
        if stage.workflow is None or not stage.workflow.background_error:
            return ""
        error = self.user_text(stage.workflow.background_error)
        return f"one of its tasks raised, and no code has taken the error: {error}"

    def user_text(self, text: str) -> str:
        return _one_line(self._masker.text(text), _USER_TEXT_LENGTH)

    def time(self, seconds: float | None) -> str:
        time, now = datetime.fromtimestamp(seconds or 0, UTC), datetime.fromtimestamp(self._reader.now, UTC)
        return f"{time:%H:%M:%S} UTC" if time.date() == now.date() else f"{time:%Y-%m-%d %H:%M:%S} UTC"


def _why_stopping(stage: Stage) -> str:
    """Return the end of the sentence for a workflow that is stopping or restarting. It is empty for any other."""
    restart = stage.workflow.restart if stage.workflow else None
    if restart is not None and stage.status is StageStatus.SUSPENDED:
        return _BEFORE_RESTART[restart]
    return _AFTER_STOP.get(stage.stop_reason, "")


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
    """Return the sentence of the run's most urgent open stage. It is empty if the run has ended."""
    if run.status.is_terminal:
        return ""
    if run.paused:
        return _PAUSED
    if run.is_waiting:
        reason = WaitExplainer(reader, run, []).why_run_waits
        return (
            f"cancelling, for which its code needs a turn; {reason}"
            if run.status is RunStatus.CANCELLING
            else reason
        )

    given = {"run_id": run.id, "served": list(reader.served)}
    if not (found := bulk.read(reader.connection, tables.stages, _MOST_URGENT_STAGE, given)):
        return "none of its stages can begin; rerun or skip one"

    stage = row_format.to_stage(found[0])
    mentioned = _workflow_to_mention(reader, run)
    explainer = WaitExplainer(reader, run, [stage])
    sentence = f"stage {stage.name!r}: {explainer.of(stage)}"

    if mentioned is not None and mentioned.position != stage.position:
        note = explainer.background_error(mentioned) or _AFTER_STOP[mentioned.stop_reason].removeprefix("; ")
        sentence += f"; workflow {mentioned.name!r}: {note}"
    if run.status is not RunStatus.CANCELLING:
        return sentence
    if stage.step is not None and stage.step.is_protected:
        where = "in an except or finally block" if stage.step.is_cleanup else "under asyncio.shield"
        sentence += f"; that step is {where}, so only a forced cancel stops it"
    elif stage.kind.outlasts_stop:
        sentence += "; cancel that call's run too, or force the cancel, if it should not wait for the call"
    return f"cancelling; {sentence}"


def _workflow_to_mention(reader: ViewReader, run: Run) -> Stage | None:
    """Return an open workflow that is being stopped or has a failed asyncio task, if the run has one.

    The run's sentence usually names a step and not its workflow, so it would otherwise not mention the stop or the
    error.
    """
    keys = [(run.id, position) for position in run.noted_workflows]
    for stage in map(row_format.to_stage, bulk.select(reader.connection, tables.stages, keys)):
        is_open = not stage.status.is_terminal and not stage.removed
        if (
            is_open
            and stage.workflow
            and (stage.workflow.background_error or stage.stop_reason in _AFTER_STOP)
        ):
            return stage
    return None

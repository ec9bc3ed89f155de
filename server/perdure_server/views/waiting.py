"""Says, in one sentence, why a stage or a run has not ended."""

from collections.abc import Iterable
from datetime import UTC, datetime

import sqlalchemy as sa

from perdure._enums import StageStatus
from perdure_server.core.model import Run, Stage
from perdure_server.store import rows, tables
from perdure_server.views.common import Look
from perdure_server.views.masking import Masker

_NAMES_SHOWN = 3
_QUESTION_LENGTH = 200
_CHUNK = 5_000
_ACTIVE = [
    status.value for status in StageStatus if not status.is_terminal and status is not StageStatus.PENDING
]
_PAUSED = "the run is paused; resume it to go on"
_column = tables.stages.c


class Waits:
    """The sentences for some stages of one run."""

    def __init__(self, look: Look, run: Run, stages: Iterable[Stage], masker: Masker) -> None:
        self._look = look
        self._run = run
        self._masker = masker
        self._unsettled: dict[int, tuple[str, StageStatus]] = {}

        pending = [stage for stage in stages if stage.status is StageStatus.PENDING]
        awaited = sorted({each for stage in pending for each in (*stage.waits_for, stage.parent or 0)})
        query = sa.select(_column.position, _column.name, _column.status)
        query = query.where(_column.run_id == run.id, sa.not_(_column.settled))
        for start in range(0, len(awaited), _CHUNK):
            chunk = query.where(_column.position.in_(awaited[start : start + _CHUNK]))
            for position, name, status in look.connection.execute(chunk):
                self._unsettled[position] = (name, StageStatus(status))

    def of(self, stage: Stage) -> str:
        lease = stage.lease
        match stage.status:
            case StageStatus.PENDING:
                return self._prerequisites(stage)
            case StageStatus.READY if self._run.paused:
                return _PAUSED
            case StageStatus.READY if stage.handler in self._look.served:
                return f"waiting for a free worker that serves handler {stage.handler!r}"
            case StageStatus.READY:
                return f"no worker serves handler {stage.handler!r}"
            case StageStatus.RUNNING if lease is not None:
                return f"running on worker {lease.worker_id!r}, leased until {self._time(lease.expires_at)}"
            case StageStatus.WAITING_FOR_APPROVAL:
                return f"waiting for approval{self._until(stage)}{self._question(stage)}"
            case StageStatus.WAITING_FOR_SIGNAL:
                return f"waiting for signal {stage.signal!r}{self._until(stage)}"
            case StageStatus.SLEEPING | StageStatus.RETRY_SCHEDULED:
                return self._timer(stage)
            case _:
                return ""

    def _timer(self, stage: Stage) -> str:
        time = self._time(stage.due_at)
        if stage.due_at == stage.deadline:
            return f"its poll times out at {time}" if stage.handler else f"sleeping until {time}"
        if stage.status is StageStatus.SLEEPING and not stage.poll_count:
            return f"the run's start is delayed until {time}"

        if stage.status is StageStatus.SLEEPING:
            coming = f"poll {stage.poll_count + 1} at {time}, timing out at {self._time(stage.deadline)}"
        elif stage.lease is not None:
            coming = f"its lease was lost {stage.loss_count} times; it runs again at {time}"
        else:
            coming = f"retry {stage.retries_in_a_row} of {stage.max_retries} at {time}"
        return f"{coming}, if the run has been resumed" if self._run.paused else coming

    def _prerequisites(self, stage: Stage) -> str:
        unsettled = [self._unsettled[position] for position in stage.waits_for if position in self._unsettled]
        if not stage.in_sequence:
            unsettled = [each for each in unsettled if each[1] is not StageStatus.SKIPPED] or unsettled
        if stage.parent is not None and not stage.spawned:
            appender = self._unsettled[stage.parent]
            unsettled = unsettled if appender[1].is_terminal else [appender]

        phrases = [_phrase(name, status) for name, status in unsettled[:_NAMES_SHOWN]]
        if len(unsettled) > _NAMES_SHOWN:
            phrases.append(f"{len(unsettled) - _NAMES_SHOWN} more")

        *others, last = phrases
        return f"waiting for {', '.join(others)} and {last}" if others else f"waiting for {last}"

    def _until(self, stage: Stage) -> str:
        return "" if stage.deadline is None else f", until {self._time(stage.deadline)}"

    def _question(self, stage: Stage) -> str:
        question = " ".join(self._masker.text((stage.approval_message or b"").decode()).split())
        if len(question) > _QUESTION_LENGTH:
            question = question[:_QUESTION_LENGTH] + "..."
        return f": {question}" if question else ""

    def _time(self, seconds: float | None) -> str:
        time, now = datetime.fromtimestamp(seconds or 0, UTC), datetime.fromtimestamp(self._look.now, UTC)
        return f"{time:%H:%M:%S} UTC" if time.date() == now.date() else f"{time:%Y-%m-%d %H:%M:%S} UTC"


def _phrase(name: str, status: StageStatus) -> str:
    if not status.is_terminal:
        return f"stage {name!r}"
    if status is StageStatus.COMPLETED:
        return f"the stages that {name!r} appended"
    return f"the stages before {name!r}"


def of_run(look: Look, run: Run) -> str:
    """The sentence of a stage that holds the run up: for choice, one that needs a person."""
    if run.status.is_terminal:
        return ""
    if run.paused:
        return _PAUSED

    unserved = _column.queued_at.is_not(None) & _column.handler.not_in(look.served)
    needs_a_person = sa.case(
        (unserved, 0), (_column.status == StageStatus.WAITING_FOR_APPROVAL.value, 1), else_=2
    )
    active = sa.select(tables.stages).where(_column.run_id == run.id, _column.status.in_(_ACTIVE))
    stage = rows.to_stage(
        look.connection.execute(active.order_by(needs_a_person, _column.position).limit(1)).one()
    )

    masker = Masker.of_run(look.connection, run.id) if stage.approval_message else Masker([])
    return f"stage {stage.name!r}: {Waits(look, run, [], masker).of(stage)}"

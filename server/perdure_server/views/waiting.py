"""Says, in one sentence, why a stage or a run has not ended."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

import sqlalchemy as sa

from perdure._enums import StageStatus
from perdure_server.core.model import Run, Stage
from perdure_server.store import rows, tables
from perdure_server.views.common import Look

_NAMES_SHOWN = 3
_CHUNK = 5_000
_ACTIVE = [
    status.value for status in StageStatus if not status.is_terminal and status is not StageStatus.PENDING
]
_column = tables.stages.c


class Waits:
    """The sentences for some stages of one run."""

    def __init__(self, look: Look, run: Run, stages: Iterable[Stage]) -> None:
        self._look = look
        self._unsettled: dict[int, tuple[str, StageStatus]] = {}

        pending = (stage for stage in stages if stage.status is StageStatus.PENDING)
        awaited = sorted({position for stage in pending for position in stage.waits_for})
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
                return self._prerequisites(stage.waits_for)
            case StageStatus.READY if stage.handler in self._look.served:
                return f"waiting for a free worker that serves handler {stage.handler!r}"
            case StageStatus.READY:
                return f"no worker serves handler {stage.handler!r}"
            case StageStatus.RUNNING if lease is not None:
                return f"running on worker {lease.worker_id!r}, leased until {self._time(lease.expires_at)}"
            case StageStatus.RETRY_SCHEDULED if lease is not None:
                return f"its lease was lost {stage.loss_count} times; it runs again at {self._time(stage.due_at)}"
            case StageStatus.RETRY_SCHEDULED:
                return f"retry {stage.retry_count} of {stage.max_retries} at {self._time(stage.due_at)}"
            case _:
                return ""

    def _prerequisites(self, positions: Sequence[int]) -> str:
        unsettled = [self._unsettled[position] for position in positions if position in self._unsettled]
        phrases = [_phrase(name, status) for name, status in unsettled[:_NAMES_SHOWN]]
        if len(unsettled) > _NAMES_SHOWN:
            phrases.append(f"{len(unsettled) - _NAMES_SHOWN} more")

        *others, last = phrases
        return f"waiting for {', '.join(others)} and {last}" if others else f"waiting for {last}"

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
    """The sentence of a stage that holds the run up: for choice, one that no worker serves."""
    if run.status.is_terminal:
        return ""

    active = sa.select(tables.stages).where(_column.run_id == run.id, _column.status.in_(_ACTIVE))
    active = active.order_by(_column.position).limit(1)
    unserved = active.where(_column.queued_at.is_not(None), _column.handler.not_in(look.served))
    row = look.connection.execute(unserved).first() or look.connection.execute(active).one()

    stage = rows.to_stage(row)
    return f"stage {stage.name!r}: {Waits(look, run, []).of(stage)}"

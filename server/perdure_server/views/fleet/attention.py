"""Lists what needs a person across all of an application's runs, for the dashboard's front page."""

from contextlib import suppress
from typing import NamedTuple

import sqlalchemy as sa

from perdure._shared.enums import StageStatus
from perdure._shared.run_requests import entity_handler
from perdure.v1 import run_pb2
from perdure_server.core.runs.causes import REJECTION
from perdure_server.masking.masker import Masker
from perdure_server.store import tables
from perdure_server.store.errors import Damaged
from perdure_server.views import stage_rows
from perdure_server.views.fleet.backlog import Backlog, QueueView, backlog
from perdure_server.views.reader import ViewReader
from perdure_server.views.runs import stage_views
from perdure_server.views.waiting.actions import rerun_refusal

_MOST_SHOWN = 3
_MOST_GROUPS = 50
_MOST_CALLS_CHECKED = 50
_stage, _run, _entity = tables.stages.c, tables.runs.c, tables.entities.c
_CAUSE = (_run.failed_handler, _run.failed_code, _run.failed_step, _run.failed_type, _run.failed_place)

# This is a range, so that the index of failures finds the calls of entities without reading any other run.
_IS_CALL = (_run.failed_handler >= entity_handler("")) & (_run.failed_handler < entity_handler(chr(0x10FFFF)))
_OF_ITS_ENTITY = (_entity.app == _run.app, _entity.name == _run.name, _entity.key == _run.key)


class WaitingStage(NamedTuple):
    """A stage that is stalled or waits for approval, with what identifies its run."""

    run_id: str
    run_name: str
    method: str | None
    # The run's key, or else its idempotency key.
    key: str | None
    stage: run_pb2.StageView


class WaitingStagesQuery(NamedTuple):
    """Asks for a page of the stages in one status, oldest run first."""

    status: StageStatus
    size: int
    # The run id and the position of the last stage on the previous page.
    after: tuple[str, int] = ("", 0)


class UnservedQueue(NamedTuple):
    """The queue of a handler that no worker offers, and a run that is waiting in that queue."""

    queue: QueueView
    next_run_id: str


class FailureGroup(NamedTuple):
    """The FAILED runs that have the same cause. The fields up to `place` are the run's `failed_` columns."""

    handler: str
    code: str
    step: str
    type: str
    place: str
    run_count: int
    latest_at: float
    # Set if part of the cause is masked. No filter can then find the group, so the page links to this run of it.
    masked_run_id: str = ""

    @property
    def is_rejection(self) -> bool:
        return self.type == REJECTION


class Attention(NamedTuple):
    backlog: Backlog
    approvals: list[WaitingStage]
    stalled: list[WaitingStage]
    unserved: list[UnservedQueue]
    # Only runs that are still FAILED count. The group with the latest failure comes first.
    failures: list[FailureGroup]
    has_more_failures: bool
    # The failed calls of entities that can no longer be rerun. They are not among `failures`.
    past_calls: list[FailureGroup]
    has_more_past_calls: bool


def attention(reader: ViewReader, _request: None) -> Attention:
    waiting = backlog(reader, None)
    unserved = [queue for queue in waiting.queues if not queue.workers][:_MOST_GROUPS]
    is_past = _is_past_call(reader)
    others = _failures(reader, _run.failed_handler.is_(None) | ~_IS_CALL)
    failures = others + _failures(reader, _IS_CALL & ~is_past)
    failures.sort(key=lambda group: group.latest_at, reverse=True)
    past_calls = _failures(reader, _IS_CALL & is_past)
    return Attention(
        waiting,
        waiting_stages(reader, WaitingStagesQuery(StageStatus.WAITING_FOR_APPROVAL, _MOST_SHOWN))
        if waiting.approvals
        else [],
        waiting_stages(reader, WaitingStagesQuery(StageStatus.STALLED, _MOST_SHOWN))
        if waiting.stalled
        else [],
        [UnservedQueue(queue, _first_queued_run(reader, queue.route)) for queue in unserved],
        failures[:_MOST_GROUPS],
        len(failures) > _MOST_GROUPS,
        past_calls[:_MOST_GROUPS],
        len(past_calls) > _MOST_GROUPS,
    )


def waiting_stages(reader: ViewReader, page: WaitingStagesQuery) -> list[WaitingStage]:
    found = stage_rows.needing_a_person(reader, page.status, page.after, page.size)
    runs = {run.id: run for run in reader.runs({run_id for run_id, _ in found})}

    listed = []
    for run_id, position in found:
        run = runs[run_id]
        # The list of runs shows a damaged run, and nobody could act on its stage here.
        with suppress(Damaged):
            masker = Masker.of_run(reader.connection, run.id)
            [view] = stage_views.without_payloads(reader, run, [position], masker)
            method = run.entity_call.method if run.entity_call else None
            key = masker.text(run.key or run.idempotency_key or "") or None
            listed.append(WaitingStage(run.id, run.name, method, key, view))
    return listed


def _first_queued_run(reader: ViewReader, route: str) -> str:
    query = sa.select(_stage.run_id).where(
        _stage.app == reader.app, _stage.route == route, _stage.queued_at.is_not(None)
    )
    return (
        reader.connection.scalar(
            query.order_by(_stage.limiter, _stage.priority.desc(), _stage.queued_at).limit(1)
        )
        or ""
    )


def _is_past_call(reader: ViewReader) -> sa.ColumnElement[bool]:
    """Return the condition that a failed call of an entity can no longer be rerun.

    The entity's row settles that for a call that a later one has overtaken.
    The newest of the other calls are checked one by one, and the rest are taken to need a person.
    """
    is_overtaken = sa.exists().where(*_OF_ITS_ENTITY, _entity.last_call > _run.id)
    unsettled = sa.select(_run.id).where(
        _run.app == reader.app, _run.failed_code.is_not(None), _IS_CALL, ~is_overtaken
    )
    ids = reader.connection.scalars(unsettled.order_by(_run.ended_at.desc()).limit(_MOST_CALLS_CHECKED)).all()
    return is_overtaken | _run.id.in_([run.id for run in reader.runs(ids) if rerun_refusal(reader, run)])


def _failures(reader: ViewReader, condition: sa.ColumnElement[bool]) -> list[FailureGroup]:
    latest = sa.func.max(_run.ended_at)
    query = (
        sa.select(*_CAUSE, sa.func.count(), latest, sa.func.max(_run.id))
        .where(_run.app == reader.app, _run.failed_code.is_not(None), condition)
        .group_by(*_CAUSE)
        .order_by(latest.desc())
    )

    groups = []
    for *cause, count, latest_at, newest_id in reader.connection.execute(query.limit(_MOST_GROUPS + 1)).all():
        # What the error says is masked with the secrets of one run of the group. If that leaves it readable, then that
        # run's own page shows it too, so nothing more is revealed.
        if masker := _masker_of_group(reader, cause, newest_id):
            handler, code, step, kind, place = (each or "" for each in cause)
            group = FailureGroup(
                handler, masker.text(code), step, masker.text(kind), masker.text(place), count, latest_at
            )
            is_masked = (group.code, group.type, group.place) != (code, kind, place)
            groups.append(group._replace(masked_run_id=newest_id) if is_masked else group)
    return groups


def _masker_of_group(reader: ViewReader, cause: list[str | None], newest_id: str) -> Masker | None:
    """Return the masker of the group's newest run whose secrets are not damaged, if there is such a run."""
    run_id: str | None = newest_id
    while run_id:
        with suppress(Damaged):
            return Masker.of_run(reader.connection, run_id)
        in_group = (column == value for column, value in zip(_CAUSE, cause, strict=True))
        older = sa.select(sa.func.max(_run.id)).where(_run.app == reader.app, _run.id < run_id, *in_group)
        run_id = reader.connection.scalar(older)
    return None

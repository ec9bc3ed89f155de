"""What needs a person, across an application's runs."""

from typing import NamedTuple

import sqlalchemy as sa

from perdure._shared.enums import StageStatus
from perdure.v1 import run_pb2
from perdure_server.store import tables
from perdure_server.views.fleet.backlog import Backlog, QueueView, backlog
from perdure_server.views.masking.masker import Masker
from perdure_server.views.reader import Look
from perdure_server.views.runs import stage_views

_MOST_SHOWN = 3
_MOST_GROUPS = 50
_stage, _run = tables.stages.c, tables.runs.c


class Waiter(NamedTuple):
    run_id: str
    run_name: str
    idempotency_key: str | None
    stage: run_pb2.StageView


class WaitersPage(NamedTuple):
    """Those in one status, oldest run first, after a run's id and a position."""

    status: StageStatus
    size: int
    after: tuple[str, int] = ("", 0)


class Unserved(NamedTuple):
    queue: QueueView
    next_run_id: str


class FailureGroup(NamedTuple):
    handler: str
    code: str
    run_count: int
    latest_at: float


class Attention(NamedTuple):
    backlog: Backlog
    approvals: list[Waiter]
    stalled: list[Waiter]
    unserved: list[Unserved]
    # Of the runs that are FAILED now. The group that failed last comes first.
    failures: list[FailureGroup]


def attention(look: Look, _request: None) -> Attention:
    waiting = backlog(look, None)
    unserved = [queue for queue in waiting.queues if not queue.workers][:_MOST_GROUPS]
    return Attention(
        waiting,
        waiters(look, WaitersPage(StageStatus.WAITING_FOR_APPROVAL, _MOST_SHOWN))
        if waiting.approvals
        else [],
        waiters(look, WaitersPage(StageStatus.STALLED, _MOST_SHOWN)) if waiting.stalled else [],
        [Unserved(queue, _next_in_line(look, queue.handler)) for queue in unserved],
        _failures(look),
    )


def waiters(look: Look, page: WaitersPage) -> list[Waiter]:
    query = (
        sa.select(_stage.run_id, _stage.position)
        .where(_stage.app == look.app, sa.text(tables.NEEDS_A_PERSON), _stage.status == page.status.value)
        .where(sa.tuple_(_stage.run_id, _stage.position) > page.after)
        .order_by(_stage.run_id, _stage.position)
    )
    found = look.connection.execute(query.limit(page.size)).all()
    runs = {run.id: run for run in look.runs({row.run_id for row in found})}

    listed = []
    for row in found:
        run = runs[row.run_id]
        masker = Masker.of_run(look.connection, run.id)
        [view] = stage_views.briefly(look, run, [row.position], masker)
        listed.append(Waiter(run.id, run.name, masker.text(run.idempotency_key or "") or None, view))
    return listed


def _next_in_line(look: Look, handler: str) -> str:
    query = sa.select(_stage.run_id).where(
        _stage.app == look.app, _stage.handler == handler, _stage.queued_at.is_not(None)
    )
    return (
        look.connection.scalar(
            query.order_by(_stage.limiter, _stage.priority.desc(), _stage.queued_at).limit(1)
        )
        or ""
    )


def _failures(look: Look) -> list[FailureGroup]:
    latest = sa.func.max(_run.ended_at)
    query = (
        sa.select(_run.failed_handler, _run.failed_code, sa.func.count(), latest, sa.func.max(_run.id))
        .where(_run.app == look.app, _run.failed_code.is_not(None))
        .group_by(_run.failed_handler, _run.failed_code)
        .order_by(latest.desc())
    )
    # One run's secrets are enough: if they leave the code as it is, that run's own view shows it too.
    return [
        FailureGroup(handler, Masker.of_run(look.connection, run_id).text(code), count, latest_at)
        for handler, code, count, latest_at, run_id in look.connection.execute(
            query.limit(_MOST_GROUPS)
        ).all()
    ]

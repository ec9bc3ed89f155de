"""The stages that policies are holding back."""

from collections import defaultdict
from typing import NamedTuple

import sqlalchemy as sa

from perdure_server.core.policies import split_gate
from perdure_server.store import rows, tables
from perdure_server.views.common import Look
from perdure_server.views.masking import Masker
from perdure_server.views.waiting import Waits

_MOST_PER_POLICY = 5
_stage = tables.stages.c


class HeldQueue(NamedTuple):
    """Those of one handler at one gate, with a stage that is among them and its `waiting_on`."""

    handler: str
    depth: int
    since: float
    run_id: str
    position: int
    reason: str


def held_queues(look: Look, _request: None) -> dict[str, list[HeldQueue]]:
    """By policy, the deepest first."""
    is_held = (_stage.app == look.app, _stage.gate > "", _stage.ready_at.is_not(None))
    query = sa.select(_stage.gate, _stage.handler, sa.func.count(), sa.func.min(_stage.ready_at)).where(
        *is_held
    )
    query = query.group_by(_stage.gate, _stage.handler).order_by(sa.func.count().desc())

    found: dict[str, list[HeldQueue]] = defaultdict(list)
    for gate, handler, depth, since in look.connection.execute(query).all():
        if len(queues := found[split_gate(gate)[0]]) < _MOST_PER_POLICY:
            oldest = sa.select(tables.stages).where(*is_held, _stage.gate == gate, _stage.handler == handler)
            row = look.connection.execute(oldest.order_by(_stage.ready_at).limit(1)).one()
            run, stage = look.run(row.run_id), rows.to_stage(row)
            reason = Waits(look, run, [stage], Masker.of_run(look.connection, run.id)).of(stage)
            queues.append(HeldQueue(handler, depth, since, run.id, stage.position, reason))
    return dict(found)

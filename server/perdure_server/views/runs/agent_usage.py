"""Reads the tokens, tool calls and money that a run's agents have used.

Each call of a model is a stage whose handler is named `AGENT.model`, and which saves its usage as progress.
"""

import json
import math
from typing import NamedTuple

import sqlalchemy as sa

from perdure_server.core.model.run import Run
from perdure_server.core.payloads import Payload
from perdure_server.store import bulk, tables
from perdure_server.views.reader import ViewReader
from perdure_server.views.stage_rows import present_in

_SUFFIX = ".model"
_LONGEST_PROGRESS = 320
_COUNTS = ("input_tokens", "output_tokens", "tool_calls")
_stage, _payload = tables.stages.c, tables.payloads.c


class ModelCall(NamedTuple):
    agent: str
    input_tokens: int
    output_tokens: int
    tool_calls: int
    # In US dollars, if the agent works it out.
    cost: float | None


def model_calls(reader: ViewReader, run: Run) -> dict[int, ModelCall]:
    """Return the run's completed model calls, by the position of their stage."""
    progress = sa.select(_payload.json).where(
        _payload.run_id == _stage.run_id,
        _payload.position == _stage.position,
        _payload.kind == Payload.PROGRESS.value,
        sa.func.length(_payload.json) <= _LONGEST_PROGRESS,
    )
    query = sa.select(_stage.position, _stage.handler, progress.scalar_subquery()).where(
        present_in(run), _stage.status == "COMPLETED", _stage.handler.endswith(_SUFFIX)
    )

    found = {}
    for position, handler, stored in reader.connection.execute(query):
        row = (run.id, position, Payload.PROGRESS.value, stored, None)
        [(_, _, _, text, _)] = bulk.decrypted(reader.connection, tables.payloads, [row])
        usage = json.loads(text or "null")
        counts = [usage.get(name) for name in _COUNTS] if isinstance(usage, dict) else [None]
        if all(isinstance(count, int) for count in counts):
            found[position] = ModelCall._make(
                [handler.removesuffix(_SUFFIX), *counts, _cost(usage.get("cost"))]
            )
    return found


def _cost(saved: object) -> float | None:
    return float(saved) if isinstance(saved, int | float) and 0 <= saved < math.inf else None

"""Reads the tokens and tool calls that a run's agents have used.

Each call of a model is a stage whose handler is named `AGENT.model`, and which saves its usage as progress.
"""

import json
from typing import NamedTuple

import sqlalchemy as sa

from perdure_server.core.model.run import Run
from perdure_server.core.payloads import Payload
from perdure_server.store import tables
from perdure_server.views.reader import ViewReader
from perdure_server.views.stage_rows import present_in

_SUFFIX = ".model"
_LONGEST_PROGRESS = 200
_stage, _payload = tables.stages.c, tables.payloads.c


class ModelCall(NamedTuple):
    agent: str
    input_tokens: int
    output_tokens: int
    tool_calls: int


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
    for position, handler, text in reader.connection.execute(query):
        usage = json.loads(text or "null")
        counts = [usage.get(name) for name in ModelCall._fields[1:]] if isinstance(usage, dict) else [None]
        if all(isinstance(count, int) for count in counts):
            found[position] = ModelCall._make([handler.removesuffix(_SUFFIX), *counts])
    return found

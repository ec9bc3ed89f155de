"""Appends chunks to a run's streams, and withdraws those of work that is going to be done again.

Chunks are never changed or deleted while their run exists. To withdraw some, the server appends a *reset*, which says
from which offset one stage's earlier chunks are void. Readers skip void chunks, and a reader that already has some gets
the reset. So a withdrawal costs one row, however many chunks it covers.
"""

from collections.abc import Sequence

from perdure._shared import limits, validation
from perdure._shared.errors import InvalidRequest
from perdure.v1.worker_service_pb2 import NewChunk
from perdure_server.core.changes import RESETS, Chunk
from perdure_server.core.costs import CHUNK_COST
from perdure_server.core.decision import DecisionContext
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.model.stream_cursor import checksum_with


def check(chunks: Sequence[NewChunk]) -> int:
    """Raise `InvalidRequest` if any of the chunks is invalid. Otherwise return their size in bytes."""
    for name in {each.stream for each in chunks} - {""}:
        validation.check_name(name, "the stream's name")
    return sum([validation.check_json(each.value_json, "a chunk", limits.CHUNK_BYTES) for each in chunks])


def check_of_turn(chunks: Sequence[NewChunk], consumed: int) -> None:
    check(chunks)
    if not all(1 <= each.entry <= consumed for each in chunks):
        raise InvalidRequest(f"a chunk's entry must be from 1 to {consumed}")


def append(run: Run, stage: Stage, chunks: Sequence[NewChunk], ctx: DecisionContext) -> int:
    """Store chunks that have passed `check`, and return the offset of the first."""
    first, run_id, name, now = run.last_offset + 1, run.id, stage.name, ctx.now
    rows = [
        Chunk(run_id, each.stream or limits.DEFAULT_STREAM, offset, name, now, each.value_json)
        for offset, each in enumerate(chunks, first)
    ]
    stage.first_chunk = stage.first_chunk or first
    _add(run, stage, rows, ctx)
    return first


def withdraw_unsaved(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """Withdraw the chunks that a handler emitted after it last saved progress, since it will run again."""
    withdraw(run, stage, stage.first_unsaved_chunk, ctx)


def withdraw_all(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    withdraw(run, stage, stage.first_chunk, ctx)


def withdraw(run: Run, stage: Stage, from_offset: int, ctx: DecisionContext) -> None:
    """Withdraw the stage's chunks from this offset on. Do nothing if it is 0."""
    if not from_offset:
        return
    run.last_reset = run.last_offset + 1
    stage.first_unsaved_chunk = 0
    if from_offset <= stage.first_chunk:
        stage.first_chunk = 0
    _add(run, stage, [Chunk(run.id, RESETS, run.last_reset, stage.name, ctx.now, str(from_offset))], ctx)


def keep_all(stage: Stage) -> None:
    """Let the stage's chunks stand whatever becomes of the stage, because their work will not be done again."""
    stage.first_chunk = stage.first_unsaved_chunk = 0


def _add(run: Run, stage: Stage, rows: list[Chunk], ctx: DecisionContext) -> None:
    run.last_offset += len(rows)
    run.stream_checksum = checksum_with(run.stream_checksum, rows)
    ctx.changes.chunks.setdefault(run.id, []).extend(rows)
    ctx.touch(run, stage)
    ctx.spend(len(rows) * CHUNK_COST + sum([len(each.json) for each in rows]))

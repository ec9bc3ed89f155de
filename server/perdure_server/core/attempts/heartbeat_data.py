"""Stores what a worker sends while an attempt runs: log lines, progress, chunks, and secrets to mask."""

from collections.abc import Mapping, Sequence

from perdure._shared import limits, truncation, validation
from perdure._shared.errors import InvalidRequest
from perdure.v1 import run_pb2, worker_service_pb2
from perdure_server.core.changes import LogLine
from perdure_server.core.costs import LINE_COST
from perdure_server.core.decision import DecisionContext
from perdure_server.core.model.lease import Lease
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.payloads import Payload
from perdure_server.core.runs import run_context, streams

_LOG_FULL = f"more than {limits.LOG_LINES} lines were logged{truncation.CUT_MARKER}"
_YEAR_10000 = 253_402_300_800


def has_gap(stage: Stage, notes: worker_service_pb2.Notes) -> bool:
    """Return whether the worker has sent chunks that are not stored, as after a restore of the database."""
    return stage.lease is not None and notes.chunks_before > stage.lease.chunk_count


def check(stage: Stage, notes: worker_service_pb2.Notes) -> None:
    """Raise `InvalidRequest` if the progress or a chunk is invalid. Log lines and secrets are never refused."""
    if notes.progress_json:
        validation.check_json(notes.progress_json, "progress", limits.PROGRESS_BYTES)
    if notes.chunks_before < 0:
        raise InvalidRequest("chunks_before must be at least 0")
    if notes.chunks:
        if stage.workflow is not None:
            raise InvalidRequest("a workflow's chunks must be in its turn's result")
        assert stage.lease is not None
        new = _new_chunks(stage.lease, notes)
        validation.check_streamed(
            stage.lease.chunk_count + len(new), stage.lease.chunk_bytes + streams.check(new)
        )


def save_logs(run: Run, stage: Stage, notes: worker_service_pb2.Notes, ctx: DecisionContext) -> None:
    """Store the attempt's new log lines, up to its limit, and the secrets to mask."""
    lease = stage.lease
    assert lease is not None
    run_context.mask(run, notes.secrets_json, ctx)

    lineage = run.lineage(stage) if notes.logs else ""
    for line in notes.logs:
        if lease.log_count > limits.LOG_LINES:
            break
        # The worker has sent this line before.
        if 0 < line.number <= lease.log_count:
            continue

        lease.log_count += 1
        if lease.log_count > limits.LOG_LINES:
            saved = _log(run.app, _LOG_FULL, run_pb2.LOG_LEVEL_WARNING, {}, ctx)
        else:
            saved = _log(run.app, line.message, line.level, {}, ctx)

        if 0 < line.time.seconds < _YEAR_10000 - 10:
            saved.time = line.time.seconds + line.time.nanos / 1e9
        saved.run_id, saved.position, saved.attempt = run.id, stage.position, stage.attempt_count
        saved.lineage = lineage
        ctx.touch(run, stage)


def save_work(run: Run, stage: Stage, notes: worker_service_pb2.Notes, ctx: DecisionContext) -> None:
    """Store the chunks and the progress of notes that have passed `check`. Progress restarts the progress timeout."""
    lease = stage.lease
    assert lease is not None
    # A repeat of an old request can arrive late. Its progress must not pass for that of the later chunks.
    is_outdated = (
        notes.HasField("chunks_before") and notes.chunks_before + len(notes.chunks) < lease.chunk_count
    )

    if new := _new_chunks(lease, notes):
        first = streams.append(run, stage, new, ctx)
        stage.first_unsaved_chunk = stage.first_unsaved_chunk or first
        lease.chunk_count += len(new)
        lease.chunk_bytes += sum([truncation.size_of(each.value_json) for each in new])
    if (text := notes.progress_json) and not is_outdated:
        lease.progress_at, stage.first_unsaved_chunk = ctx.now, 0
        stage.progress_size = truncation.size_of(text)
        ctx.store_for_stage(run, stage, Payload.PROGRESS, text)


def _new_chunks(lease: Lease, notes: worker_service_pb2.Notes) -> Sequence[worker_service_pb2.NewChunk]:
    repeated = lease.chunk_count - notes.chunks_before if notes.HasField("chunks_before") else 0
    return notes.chunks[repeated:]


def warn(run: Run, stage: Stage, message: str, ctx: DecisionContext) -> None:
    """Add a warning from the server to the stage's log."""
    line = _log(run.app, message, run_pb2.LOG_LEVEL_WARNING, {}, ctx)
    line.run_id, line.position, line.attempt = run.id, stage.position, stage.attempt_count
    line.lineage = run.lineage(stage)


def log_outside_runs(
    app: str, message: str, level: int, labels: Mapping[str, str], ctx: DecisionContext
) -> None:
    """Store a log line that belongs to an application but to no run."""
    validation.check_labels(labels)
    _log(app, message, level, dict(labels), ctx)


def _log(app: str, message: str, level: int, labels: dict[str, str], ctx: DecisionContext) -> LogLine:
    if not run_pb2.LOG_LEVEL_DEBUG <= level <= run_pb2.LOG_LEVEL_CRITICAL:
        level = run_pb2.LOG_LEVEL_INFO

    message = truncation.cut(message, limits.LOG_LINE_BYTES)
    line = LogLine(ctx.ids.make(ctx.now), app, ctx.now, level, message, labels)
    ctx.changes.logs.append(line)
    ctx.spend(LINE_COST * (1 + len(labels)) + len(message))
    return line

"""Views of stages. Rows know their payloads' sizes, so only what will be shown is read."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import sqlalchemy as sa

from perdure import _limits as limits
from perdure._enums import StageStatus
from perdure._errors import InvalidRequest, NotFound
from perdure.v1 import run_pb2
from perdure.v1 import run_service_pb2 as wire
from perdure_server.core import specs, tokens
from perdure_server.core.model import Run, Stage
from perdure_server.core.moment import EndedAttempt, Payload, PayloadKey
from perdure_server.store import bulk, reads, rows, tables
from perdure_server.views.common import Look, fitting, timestamp
from perdure_server.views.masking import Masker
from perdure_server.views.waiting import Waits

# Masking can make text 2.6 times as long. With that, a stage that is within these fits in a reply.
_INLINE_BYTES = 128 * limits.KIB
_INLINE_ATTEMPTS = limits.TURNS_SHOWN

_STAGES_PER_READ = 500
_ATTEMPTS_PER_PAGE = 500
_CHARACTERS_PER_PAGE = limits.REPLY_BYTES // 4

_column = tables.stages.c
_PAYLOAD_OF_PART = {
    run_pb2.STAGE_PART_INPUT: Payload.INPUT,
    run_pb2.STAGE_PART_OUTPUT: Payload.OUTPUT,
    run_pb2.STAGE_PART_PROGRESS: Payload.PROGRESS,
}


def at_position(look: Look, run: Run, position: int) -> Stage:
    for row in bulk.select(look.connection, tables.stages, [(run.id, position)]):
        if not (stage := rows.to_stage(row)).removed:
            return stage
    raise NotFound(f"run {run.id} has no stage at position {position}")


def present_in(run: Run) -> sa.ColumnElement[bool]:
    return (_column.run_id == run.id) & sa.not_(_column.removed)


def read(
    look: Look, run: Run, count: int, *conditions: sa.ColumnElement[bool], offset: int = 0
) -> list[Stage]:
    """In order of position."""
    query = sa.select(tables.stages).where(present_in(run), *conditions).order_by(_column.position)
    return [rows.to_stage(row) for row in look.connection.execute(query.offset(offset).limit(count)).all()]


def from_position(look: Look, run: Run, position: int, masker: Masker) -> Iterator[run_pb2.StageView]:
    """The run's stages from there on, read as they are asked for."""
    while found := read(look, run, _STAGES_PER_READ, _column.position >= position):
        stages = _worth_reading(found)
        yield from _views(look, run, stages, masker, _small_payloads(look, run, stages), _inline_attempts)
        position = stages[-1].position + 1


def briefly(look: Look, run: Run, stages: Sequence[Stage], masker: Masker) -> list[run_pb2.StageView]:
    """Views with no payloads, and with only the latest attempts."""
    return list(_views(look, run, stages, masker, {}, _latest_attempts))


def read_stage(look: Look, request: wire.ReadStageRequest) -> wire.ReadStageResponse:
    run = look.run(request.run_id)
    stage = at_position(look, run, request.position)
    masker = Masker.of_run(look.connection, run.id)
    offset = limits.page_number(request.page_token)

    if request.part == run_pb2.STAGE_PART_ATTEMPTS:
        offset = max(offset, _first_attempt_shown(stage) - 1)
        numbers = range(offset + 1, min(offset + _ATTEMPTS_PER_PAGE, stage.attempt_count) + 1)
        ended = reads.attempts(look.connection, [(run.id, stage.position, number) for number in numbers])
        attempts = (_attempt(run, stage, number, ended, masker) for number in numbers)
        response = wire.ReadStageResponse(attempts=fitting(attempts))
        offset, total = offset + len(response.attempts), stage.attempt_count
    elif request.part in _PAYLOAD_OF_PART:
        key = (run.id, stage.position, _PAYLOAD_OF_PART[request.part].value)
        text = masker.json(reads.payloads(look.connection, [key])[key]) if _sizes(stage)[request.part] else ""
        # Progress can change between pages, but even masked it never needs a second.
        response = wire.ReadStageResponse(text=text[offset : offset + _CHARACTERS_PER_PAGE])
        offset, total = offset + _CHARACTERS_PER_PAGE, len(text)
    else:
        raise InvalidRequest("part must be INPUT, OUTPUT, PROGRESS or ATTEMPTS")

    response.next_page_token = str(offset) if offset < total else ""
    return response


def _sizes(stage: Stage) -> dict[run_pb2.StagePart, int]:
    return dict(
        zip(_PAYLOAD_OF_PART, (stage.input_size, stage.output_size, stage.progress_size), strict=True)
    )


def _worth_reading(stages: list[Stage]) -> list[Stage]:
    """The first stages, up to where their payloads alone would fill a reply."""
    room = limits.REPLY_BYTES
    for count, stage in enumerate(stages, 1):
        room -= sum(size for size in _sizes(stage).values() if size <= _INLINE_BYTES)
        if room < 0:
            return stages[:count]
    return stages


def _small_payloads(look: Look, run: Run, stages: Sequence[Stage]) -> dict[PayloadKey, str]:
    keys = [
        (run.id, stage.position, _PAYLOAD_OF_PART[part].value)
        for stage in stages
        for part, size in _sizes(stage).items()
        if 0 < size <= _INLINE_BYTES
    ]
    return reads.payloads(look.connection, keys)


def _views(
    look: Look,
    run: Run,
    stages: Sequence[Stage],
    masker: Masker,
    payloads: Mapping[PayloadKey, str],
    attempts_of: Callable[[Stage], range],
) -> Iterator[run_pb2.StageView]:
    attempt_keys = [(run.id, stage.position, number) for stage in stages for number in attempts_of(stage)]
    ended = reads.attempts(look.connection, attempt_keys)
    waits = Waits(look, run, stages, masker)
    parents = sorted({(run.id, stage.parent) for stage in stages if stage.parent is not None})
    names = {row[1]: rows.to_stage(row).name for row in bulk.select(look.connection, tables.stages, parents)}

    for stage in stages:
        view = _view(run, stage, payloads, masker)
        view.waiting_on = waits.of(stage)
        view.appended_by = names.get(stage.parent, "")
        view.attempts.extend(_attempt(run, stage, number, ended, masker) for number in attempts_of(stage))
        if stage.attempt_count and not view.attempts:
            view.omitted.append(run_pb2.STAGE_PART_ATTEMPTS)
        yield view


def _first_attempt_shown(stage: Stage) -> int:
    """A workflow's earlier turns tell nothing that its steps don't, and continuing as new deletes them."""
    return max(stage.attempt_count - limits.TURNS_SHOWN, 0) + 1 if stage.is_workflow else 1


def _inline_attempts(stage: Stage) -> range:
    numbers = range(_first_attempt_shown(stage), stage.attempt_count + 1)
    return numbers if len(numbers) <= _INLINE_ATTEMPTS else range(0)


def _latest_attempts(stage: Stage) -> range:
    return range(1, stage.attempt_count + 1)[-_INLINE_ATTEMPTS:]


def _view(run: Run, stage: Stage, payloads: Mapping[PayloadKey, str], masker: Masker) -> run_pb2.StageView:
    def payload(kind: Payload) -> str:
        return masker.json(payloads.get((run.id, stage.position, kind.value), ""))

    definition = specs.read(stage.spec).message()
    return run_pb2.StageView(
        name=stage.name,
        handler=stage.handler,
        status=f"STAGE_STATUS_{stage.status}",
        input_json=payload(Payload.INPUT),
        output_json=payload(Payload.OUTPUT),
        progress_json=payload(Payload.PROGRESS),
        omitted=[part for part, size in _sizes(stage).items() if size > _INLINE_BYTES],
        retry_count=stage.retry_count,
        next_retry_at=timestamp(stage.due_at)
        if stage.status in (StageStatus.RETRY_SCHEDULED, StageStatus.STALLED)
        else None,
        error=masker.error(stage.error),
        labels=masker.labels(definition.labels.items()),
        event=definition.event,
        workflow=stage.is_workflow,
        position=stage.position,
        created_at=timestamp(stage.created_at),
        ended_at=timestamp(stage.ended_at),
        approval_message=masker.text((stage.approval_message or b"").decode()),
        decision=_decision(stage, masker),
        poll_count=stage.poll_count,
        poll_started_at=timestamp(stage.poll_started_at),
        deadline=timestamp(stage.deadline),
        began_at=timestamp(stage.began_at),
        ready_at=timestamp(stage.ready_at),
        signal=stage.signal,
    )


def _decision(stage: Stage, masker: Masker) -> run_pb2.Decision | None:
    if stage.decision is None:
        return None
    decision = run_pb2.Decision.FromString(stage.decision)
    decision.by, decision.comment = masker.text(decision.by), masker.text(decision.comment)
    return decision


def _attempt(
    run: Run, stage: Stage, number: int, ended: Mapping[tuple[str, int, int], EndedAttempt], masker: Masker
) -> run_pb2.Attempt:
    key = (run.id, stage.position, number)
    record = ended.get(key)
    begun = record or stage.lease
    assert begun is not None, "an attempt that has not ended holds the lease"

    return run_pb2.Attempt(
        number=number,
        execution_id=tokens.execution_id(*key),
        worker_id=begun.worker_id,
        ready_at=timestamp(begun.ready_at),
        started_at=timestamp(begun.started_at),
        ended_at=timestamp(record.ended_at) if record else None,
        outcome=f"ATTEMPT_OUTCOME_{record.outcome}" if record else None,
        error=masker.error(record.error) if record else None,
    )

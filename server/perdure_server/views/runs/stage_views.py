"""Builds the views of stages, and serves ReadStage.

A stage's row has the sizes of its payloads, so a payload that is too large to show is never read.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from perdure._shared import limits, validation
from perdure._shared.enums import StageStatus
from perdure._shared.errors import InvalidRequest
from perdure.v1 import run_pb2
from perdure.v1 import run_service_pb2 as wire
from perdure_server.core.attempts import tokens
from perdure_server.core.changes import AttemptKey, EndedAttempt
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.payloads import Payload, PayloadKey
from perdure_server.masking.masker import Masker
from perdure_server.store.queries import payload_reads, run_reads
from perdure_server.views import stage_rows
from perdure_server.views.batches import batched
from perdure_server.views.reader import ViewReader
from perdure_server.views.replies import fitting, timestamp
from perdure_server.views.waiting.waiting_on import WaitExplainer

# A view includes payloads and attempts up to these limits. The view then fits in a reply even after masking,
# which can make text 2.6 times as long.
_INLINE_BYTES = 128 * limits.KIB
_INLINE_ATTEMPTS = limits.TURNS_SHOWN

_ERROR_BYTES = limits.ERROR_MESSAGE_BYTES + limits.ERROR_DETAILS_BYTES + limits.TRACEBACK_BYTES
_ATTEMPTS_PER_PAGE = 500
_CHARACTERS_PER_PAGE = limits.REPLY_BYTES // 4

_PAYLOAD_OF_PART = {
    run_pb2.STAGE_PART_INPUT: Payload.INPUT,
    run_pb2.STAGE_PART_OUTPUT: Payload.OUTPUT,
    run_pb2.STAGE_PART_PROGRESS: Payload.PROGRESS,
}


def from_position(reader: ViewReader, run: Run, position: int, masker: Masker) -> Iterator[run_pb2.StageView]:
    """Yield the views of the run's stages from `position` on. Rows are read only as needed."""
    for found in stage_rows.batches(reader, run, first=position):
        for stages in batched(found, _inline_bytes):
            ended = _ended_attempts(reader, run, stages, _inline_attempts)
            payloads = _small_payloads(reader, run, stages)
            yield from _views(reader, run, stages, masker, payloads, ended, _inline_attempts)


def without_payloads(
    reader: ViewReader, run: Run, positions: Sequence[int], masker: Masker, *, attempt_errors: bool = False
) -> list[run_pb2.StageView]:
    """Return the views of the stages at `positions`, in that order, with only their latest attempts."""
    views: dict[int, run_pb2.StageView] = {}
    for found in stage_rows.at_positions(reader, run, positions):
        for stages in batched(found, lambda stage: _most_error_bytes(stage, _latest_attempts(stage))):
            ended = _ended_attempts(reader, run, stages, _latest_attempts)
            if not attempt_errors:
                ended = {key: replace(attempt, error=None) for key, attempt in ended.items()}
            for view in _views(reader, run, stages, masker, {}, ended, _latest_attempts):
                views[view.position] = view
    return [views[position] for position in positions]


def read_stage(reader: ViewReader, request: wire.ReadStageRequest) -> wire.ReadStageResponse:
    run = reader.run(request.run_id)
    stage = stage_rows.at_position(reader, run, request.position)
    masker = Masker.of_run(reader.connection, run.id)
    offset = validation.page_number(request.page_token)

    if request.part == run_pb2.STAGE_PART_ATTEMPTS:
        offset = max(offset, _first_attempt_shown(stage) - 1)
        numbers = range(offset + 1, min(offset + _ATTEMPTS_PER_PAGE, stage.attempt_count) + 1)
        response = wire.ReadStageResponse(attempts=fitting(_attempts(reader, run, stage, numbers, masker)))
        offset, total = offset + len(response.attempts), stage.attempt_count
    elif request.part in _PAYLOAD_OF_PART:
        key = (run.id, stage.position, _PAYLOAD_OF_PART[request.part].value)
        text = (
            masker.json(payload_reads.payloads(reader.connection, [key])[key])
            if _sizes(stage)[request.part]
            else ""
        )
        # Progress can change between pages, but that does no harm: even masked, progress always fits in one
        # page.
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


def _inline_bytes(stage: Stage) -> int:
    """Return the most bytes that building a stage's view reads, apart from the stage's row."""
    payload_bytes = sum(size for size in _sizes(stage).values() if size <= _INLINE_BYTES)
    return payload_bytes + _most_error_bytes(stage, _inline_attempts(stage))


def _most_error_bytes(stage: Stage, attempts: range) -> int:
    """Return the most bytes that the errors of these attempts can take.

    The attempt that completed a stage has no error. So a stage that succeeded at once counts as 0, and many
    such stages fit in one batch.
    """
    return max(len(attempts) - (stage.status is StageStatus.COMPLETED), 0) * _ERROR_BYTES


def _ended_attempts(
    reader: ViewReader, run: Run, stages: Sequence[Stage], attempts_of: Callable[[Stage], range]
) -> dict[AttemptKey, EndedAttempt]:
    keys = [(run.id, stage.position, number) for stage in stages for number in attempts_of(stage)]
    return run_reads.attempts(reader.connection, keys)


def _attempts(
    reader: ViewReader, run: Run, stage: Stage, numbers: range, masker: Masker
) -> Iterator[run_pb2.Attempt]:
    for some in batched(numbers, lambda _: _ERROR_BYTES):
        ended = run_reads.attempts(reader.connection, [(run.id, stage.position, number) for number in some])
        yield from (_attempt(run, stage, number, ended, masker) for number in some)


def _small_payloads(reader: ViewReader, run: Run, stages: Sequence[Stage]) -> dict[PayloadKey, str]:
    keys = [
        (run.id, stage.position, _PAYLOAD_OF_PART[part].value)
        for stage in stages
        for part, size in _sizes(stage).items()
        if 0 < size <= _INLINE_BYTES
    ]
    return payload_reads.payloads(reader.connection, keys)


def _views(
    reader: ViewReader,
    run: Run,
    stages: Sequence[Stage],
    masker: Masker,
    payloads: Mapping[PayloadKey, str],
    ended: Mapping[AttemptKey, EndedAttempt],
    attempts_of: Callable[[Stage], range],
) -> Iterator[run_pb2.StageView]:
    waits = WaitExplainer(reader, run, stages, masker)
    names = stage_rows.names(reader, run, {stage.parent for stage in stages if stage.parent is not None})

    for stage in stages:
        view = _view(run, stage, payloads, masker)
        view.waiting_on = waits.of(stage)
        view.appended_by = names.get(stage.parent, "")
        view.attempts.extend(_attempt(run, stage, number, ended, masker) for number in attempts_of(stage))
        if stage.attempt_count and not view.attempts:
            view.omitted.append(run_pb2.STAGE_PART_ATTEMPTS)
        yield view


def _first_attempt_shown(stage: Stage) -> int:
    """Return the number of the oldest attempt that views show.

    A workflow's attempts are its turns, and only the latest are shown. Its steps are more informative than its old
    turns, which are deleted anyway if the workflow continues as new.
    """
    return max(stage.attempt_count - limits.TURNS_SHOWN, 0) + 1 if stage.is_workflow else 1


def _inline_attempts(stage: Stage) -> range:
    numbers = range(_first_attempt_shown(stage), stage.attempt_count + 1)
    return numbers if len(numbers) <= _INLINE_ATTEMPTS else range(0)


def _latest_attempts(stage: Stage) -> range:
    return range(1, stage.attempt_count + 1)[-_INLINE_ATTEMPTS:]


def _view(run: Run, stage: Stage, payloads: Mapping[PayloadKey, str], masker: Masker) -> run_pb2.StageView:
    def payload(kind: Payload) -> str:
        return masker.json(payloads.get((run.id, stage.position, kind.value), ""))

    definition, decided = stage.definition(), stage.approval.decision if stage.approval else None
    view = run_pb2.StageView(
        name=stage.name,
        handler=stage.handler,
        status=f"STAGE_STATUS_{stage.status}",
        input_json=payload(Payload.INPUT),
        output_json=payload(Payload.OUTPUT),
        progress_json=payload(Payload.PROGRESS),
        omitted=[part for part, size in _sizes(stage).items() if size > _INLINE_BYTES],
        next_retry_at=timestamp(stage.due_at)
        if stage.status in (StageStatus.RETRY_SCHEDULED, StageStatus.STALLED)
        else None,
        error=masker.error(stage.error),
        labels=masker.labels(definition.labels.items()),
        event=definition.event,
        position=stage.position,
        created_at=timestamp(stage.created_at),
        ended_at=timestamp(stage.ended_at),
        approval_message=masker.text(stage.approval.message.decode()) if stage.approval else "",
        decision=_decision(decided, masker) if decided is not None else None,
        earlier_decisions=[_decision(each, masker) for each in stage.earlier_decisions],
        waiting_since=timestamp(_waiting_since(stage)),
        signal_payload_example=masker.text(definition.wait_for_signal.payload_example),
        deadline=timestamp(stage.deadline),
        began_at=timestamp(stage.began_at),
        ready_at=timestamp(stage.ready_at),
    )
    stage.kind.fill_view(view)
    return view


def _waiting_since(stage: Stage) -> float | None:
    if stage.status is StageStatus.STALLED and stage.workflow is not None:
        return stage.workflow.stalled_at
    return stage.waiting_since


def _decision(stored: bytes, masker: Masker) -> run_pb2.Decision:
    decision = run_pb2.Decision.FromString(stored)
    decision.by, decision.comment = masker.text(decision.by), masker.text(decision.comment)
    return decision


def _attempt(
    run: Run, stage: Stage, number: int, ended: Mapping[AttemptKey, EndedAttempt], masker: Masker
) -> run_pb2.Attempt:
    key = (run.id, stage.position, number)
    record = ended.get(key)
    begun = record or stage.lease
    assert begun is not None, "an attempt that has not ended holds the lease"

    return run_pb2.Attempt(
        number=number,
        execution_id=tokens.execution_id(key, begun.tag),
        worker_id=begun.worker_id,
        ready_at=timestamp(begun.ready_at),
        started_at=timestamp(begun.started_at),
        ended_at=timestamp(record.ended_at) if record else None,
        outcome=f"ATTEMPT_OUTCOME_{record.outcome}" if record else None,
        error=masker.error(record.error) if record else None,
    )

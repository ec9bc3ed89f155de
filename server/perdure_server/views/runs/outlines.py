"""Serves GetOutline: a bounded number of a run's stages in brief, counts of the rest, and suggested actions."""

from collections.abc import Iterator, Mapping, Sequence

import sqlalchemy as sa

from perdure._shared import limits, validation
from perdure._shared.enums import StageStatus
from perdure.v1 import outline_service_pb2 as wire
from perdure.v1 import run_pb2
from perdure_server.core.kinds.signal_wait import SignalWaitKind
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.payloads import Payload, PayloadKey
from perdure_server.masking.masker import Masker
from perdure_server.store import tables
from perdure_server.store.queries import payload_reads
from perdure_server.views import stage_rows
from perdure_server.views.batches import batched
from perdure_server.views.reader import ViewReader
from perdure_server.views.replies import fitting, page_size, timestamp
from perdure_server.views.runs import outline_selection, run_views
from perdure_server.views.stage_rows import present_in
from perdure_server.views.waiting import blockers, policy_holds, urgency
from perdure_server.views.waiting.waiting_on import WaitExplainer
from perdure_server.wording import shortened

_DEFAULT_STAGES = 50
_MOST_STAGES = 500
_STAGES_PER_PAGE = 2_000
_VALUES_SHOWN = 20

_PREVIEW_LENGTH = 200
# A payload must be masked whole before it is shortened, so a larger payload is not read: only its size is
# shown.
_PREVIEWED_BYTES = 16 * limits.KIB

_stage = tables.stages.c


def get_outline(reader: ViewReader, request: wire.GetOutlineRequest) -> wire.GetOutlineResponse:
    run = reader.run(request.run_id)
    masker = Masker.of_run(reader.connection, run.id)
    first = validation.page_number(request.page_token)
    room = page_size(request.max_stages, default=_DEFAULT_STAGES, largest=_MOST_STAGES)

    if request.page_token:
        return _with_page(wire.GetOutlineResponse(), reader, run, first, masker)

    by_status = stage_rows.count_by_status(reader, run)
    response = _heading(reader, run, masker)
    response.totals.extend(_count(status, counted.total) for status, counted in by_status.items())
    response.suggested_actions.extend(blockers.find(reader, run, by_status).all_actions)
    if request.every_stage or sum(counted.total for counted in by_status.values()) <= room:
        return _with_page(response, reader, run, first, masker)

    chosen = outline_selection.select_stages(reader, run, by_status, room)
    for stages in stage_rows.at_positions(reader, run, chosen):
        response.stages.extend(_outlines(reader, run, stages, masker))
    response.left_out.extend(_left_out(reader, run, dict(zip(sorted(chosen), response.stages, strict=True))))
    return response


def _heading(reader: ViewReader, run: Run, masker: Masker) -> wire.GetOutlineResponse:
    overview = run_views.overview(reader, run, masker)
    values = overview.values_json
    return wire.GetOutlineResponse(
        run=overview.run,
        value_previews={key: _preview(values[key]) for key in sorted(values)[:_VALUES_SHOWN]},
        value_count=len(values),
        unread_signals=list(dict.fromkeys(signal.name for signal in overview.unread_signals)),
    )


def _with_page(
    response: wire.GetOutlineResponse, reader: ViewReader, run: Run, first: int, masker: Masker
) -> wire.GetOutlineResponse:
    positions = stage_rows.positions(reader, run, _STAGES_PER_PAGE + 1, _stage.position >= first)
    on_page = _stage.position <= max(positions[:_STAGES_PER_PAGE], default=-1)
    found = stage_rows.batches(reader, run, on_page, first=first)
    outlines = (outline for stages in found for outline in _outlines(reader, run, stages, masker))

    response.stages.extend(fitting(outlines, limits.REPLY_BYTES - response.ByteSize()))
    if len(response.stages) < len(positions):
        response.next_page_token = str(positions[len(response.stages)])
    return response


def _left_out(
    reader: ViewReader, run: Run, shown: Mapping[int, wire.StageOutline]
) -> Iterator[wire.StageCount]:
    """Count the omitted stages by status, at the top level and under each stage that is shown."""
    names = {position: outline.name for position, outline in shown.items()}
    query = sa.select(_stage.parent, _stage.status, sa.func.count()).where(
        present_in(run),
        _stage.position.not_in(list(names)),
        _stage.parent.is_(None) | _stage.parent.in_(list(names)),
    )
    for parent, status, count in reader.connection.execute(query.group_by(_stage.parent, _stage.status)):
        yield _count(status, count, names.get(parent, ""))


def _count(status: str, count: int, appended_by: str = "") -> wire.StageCount:
    return wire.StageCount(status=f"STAGE_STATUS_{status}", count=count, appended_by=appended_by)


def _outlines(
    reader: ViewReader, run: Run, stages: Sequence[Stage], masker: Masker
) -> Iterator[wire.StageOutline]:
    waits = WaitExplainer(reader, run, stages, masker)
    previews = _previews(reader, run, stages, masker)
    parents = stage_rows.names(reader, run, {stage.parent for stage in stages if stage.parent is not None})

    for stage in stages:
        is_ready = stage.status is StageStatus.READY
        unserved = is_ready and not reader.serves(stage.route)
        held = is_ready and policy_holds.holder(reader, run, stage) is not None
        yield wire.StageOutline(
            name=stage.name,
            handler=stage.handler,
            status=f"STAGE_STATUS_{stage.status}",
            waiting_on=waits.of(stage),
            appended_by=parents.get(stage.parent),
            attempt_count=stage.attempt_count,
            error=_brief_error(masker.error(stage.error)),
            output_preview=previews.get((run.id, stage.position, Payload.OUTPUT.value)),
            progress_preview=previews.get((run.id, stage.position, Payload.PROGRESS.value)),
            began_at=timestamp(stage.began_at),
            ended_at=timestamp(stage.ended_at),
            signal=stage.kind.signal if isinstance(stage.kind, SignalWaitKind) else None,
            workflow=stage.is_workflow,
            in_workflow=stage.in_workflow,
            unserved=unserved,
            held=held,
            needs_attention=unserved or held or stage.status in urgency.NEEDS_ATTENTION,
        )


def _previews(reader: ViewReader, run: Run, stages: Sequence[Stage], masker: Masker) -> dict[PayloadKey, str]:
    sizes = {
        (run.id, stage.position, kind.value): size
        for stage in stages
        for kind, size in ((Payload.OUTPUT, stage.output_size), (Payload.PROGRESS, stage.progress_size))
        if size
    }
    previews = {key: f"({size // limits.KIB:,} KiB)" for key, size in sizes.items()}
    for keys in batched((key for key, size in sizes.items() if size <= _PREVIEWED_BYTES), sizes.__getitem__):
        previews |= {
            key: _preview(masker.json(text))
            for key, text in payload_reads.payloads(reader.connection, keys).items()
        }
    return previews


def _brief_error(error: run_pb2.Error | None) -> run_pb2.Error | None:
    return None if error is None else run_pb2.Error(code=error.code, message=_preview(error.message))


def _preview(text: str) -> str:
    return shortened(text, _PREVIEW_LENGTH)

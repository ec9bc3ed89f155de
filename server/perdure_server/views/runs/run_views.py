"""Serves GetRun and GetCurrentRun, and builds the run summaries that other views include."""

from perdure._shared import limits, validation
from perdure.v1 import run_pb2
from perdure.v1 import run_service_pb2 as wire
from perdure_server.core.attempts import failures
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.payloads import Payload
from perdure_server.masking.masker import REDACTED_JSON, Masker
from perdure_server.store.errors import Damaged
from perdure_server.store.queries import payload_reads, run_reads
from perdure_server.views import stage_rows
from perdure_server.views.reader import ViewReader
from perdure_server.views.replies import timestamp
from perdure_server.views.runs import signals, stage_views
from perdure_server.views.waiting import turns, waiting_on

# A page has a limit on stages as well as on bytes. A small stage takes several times its encoded size in
# memory, and building a page occupies a reader thread.
_STAGES_PER_PAGE = 5_000


def get_run(reader: ViewReader, request: wire.GetRunRequest) -> wire.GetRunResponse:
    run = reader.run(request.run_id)
    masker = Masker.of_run(reader.connection, run.id)
    response = (
        wire.GetRunResponse(run=_from_row(reader, run, masker))
        if request.page_token
        else overview(reader, run, masker)
    )

    first = validation.page_number(request.page_token)
    room = limits.REPLY_BYTES - response.ByteSize()
    for view in stage_views.from_position(reader, run, first, masker):
        if (room := room - view.ByteSize() - 8) < 0 or len(response.stages) == _STAGES_PER_PAGE:
            response.next_page_token = str(view.position)
            break
        response.stages.append(view)

    # Computing `waiting_on` scans the run's stages, so only the first and the last page have it. Computing it for
    # every page would make reading a run quadratic.
    if request.page_token and not response.next_page_token:
        response.run.waiting_on = waiting_on.of_run(reader, run)
    return response


def overview(reader: ViewReader, run: Run, masker: Masker) -> wire.GetRunResponse:
    """Return the run's summary, context and unread signals, without its stages."""
    run_reads.fill_context(reader.connection, [run])
    values = {key: masker.json(text) for key, text in run.context.values.items()}
    secrets = {key: REDACTED_JSON for key, text in run.context.secrets.items() if text}
    return wire.GetRunResponse(
        run=summary(reader, run, masker),
        values_json=values | secrets,
        unread_signals=signals.unread(reader, run, masker),
    )


def get_overview(reader: ViewReader, run_id: str) -> wire.GetRunResponse:
    run = reader.run(run_id)
    return overview(reader, run, Masker.of_run(reader.connection, run.id))


def get_summary(reader: ViewReader, run_id: str) -> run_pb2.RunSummary:
    return summary(reader, reader.run(run_id))


def summary(reader: ViewReader, run: Run, masker: Masker | None = None) -> run_pb2.RunSummary:
    """Return the run's summary. That of a damaged run says little else, so that a list can show the other runs."""
    try:
        if run.damage:
            raise Damaged(run.damage, run.id)
        view = _from_row(reader, run, masker)
        view.waiting_on = waiting_on.of_run(reader, run)
        view.waiting_behind = turns.waiting_behind(reader, run) or ""
        view.stalled = not run.status.is_terminal and stage_rows.is_stalled(reader, run)
    except Damaged as error:
        return run_pb2.RunSummary(
            id=run.id,
            name=run.name,
            status=f"RUN_STATUS_{run.status}",
            created_at=timestamp(run.created_at),
            waiting_on=str(error),
        )
    return view


def _from_row(reader: ViewReader, run: Run, masker: Masker | None) -> run_pb2.RunSummary:
    """Return the run's summary without `waiting_on`."""
    view = run_pb2.RunSummary(
        id=run.id,
        name=run.name,
        status=f"RUN_STATUS_{run.status}",
        version=run.version,
        schedule=run.schedule,
        scheduled_for=timestamp(run.scheduled_for),
        unread_signal_count=run.unread_count,
        created_at=timestamp(run.created_at),
        ended_at=timestamp(run.ended_at),
        stage_count=run.stage_count,
        open_stage_count=run.open_count,
        method=run.entity_call.method if run.entity_call else None,
        waiting_for_turn=run.is_waiting,
        successor=run.admission.successor if run.admission else None,
    )
    if not (run.current_labels or run.idempotency_key or run.key) and run.failed_position is None:
        return view

    masker = masker or Masker.of_run(reader.connection, run.id)
    view.idempotency_key = masker.text(run.idempotency_key or "")
    view.key = masker.text(run.key or "")
    view.labels.update(masker.labels(run.current_labels.items()))
    if run.failed_position is not None:
        failed = stage_rows.at_position(reader, run, run.failed_position)
        error = _whole_error(reader, run, failed)
        view.MergeFrom(run_pb2.RunSummary(failed_stage=failed.name, error=masker.error(error)))
    return view


def _whole_error(reader: ViewReader, run: Run, stage: Stage) -> bytes | None:
    if not (stage.error and stage.error_size):
        return stage.error
    key = (run.id, stage.position, Payload.ERROR.value)
    return failures.from_payload(payload_reads.payloads(reader.connection, [key])[key]).SerializeToString()

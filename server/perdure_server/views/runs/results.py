"""Builds the replies to GetResult and CallRun, and reads a payload that is too large for the commit loop to return."""

from perdure._shared.enums import RunStatus
from perdure._shared.errors import NotFound
from perdure.v1.run_service_pb2 import CallRunResponse, GetResultResponse
from perdure_server.core import hints
from perdure_server.core.model.unread_signals import CallState
from perdure_server.core.payloads import Payload
from perdure_server.core.waits import calls
from perdure_server.store.queries import payload_reads
from perdure_server.views.reader import ViewReader
from perdure_server.views.runs import run_views


def get_result(reader: ViewReader, run_id: str) -> GetResultResponse:
    """Read the run's result from the database.

    If the run has been rerun since it ended, the reply has an open status, and the caller asks again.
    """
    run = reader.run(run_id)
    if run.status is RunStatus.FAILED:
        failed = run_views.summary(reader, run)
        return GetResultResponse(status=failed.status, failed_stage=failed.failed_stage, error=failed.error)
    if run.status is not RunStatus.COMPLETED:
        return response(run.status, "")

    key = (run.id, run.result_position, Payload.OUTPUT.value)
    return response(run.status, payload_reads.payloads(reader.connection, [key])[key])


def response(status: RunStatus, output_json: str) -> GetResultResponse:
    return GetResultResponse(
        status=f"RUN_STATUS_{status}", output_json=output_json, output_hints=hints.of(output_json)
    )


def get_answer(reader: ViewReader, call: tuple[str, int, CallState]) -> CallRunResponse:
    """Read a call's answer. `call` is the run's id, the call's number and its state."""
    run_id, number, state = call
    key = calls.answer_key(reader.run(run_id).id, number)
    for text in payload_reads.payloads(reader.connection, [key]).values():
        return call_response(run_id, state, text)
    raise NotFound(f"run {run_id} no longer has the call's answer")


def call_response(run_id: str, state: CallState, text: str) -> CallRunResponse:
    if state is CallState.OPEN:
        return CallRunResponse()
    answer = calls.read(run_id, state, text)
    if isinstance(answer, str):
        return CallRunResponse(reply_json=answer, reply_hints=hints.of(answer))
    return CallRunResponse(refusal=answer)

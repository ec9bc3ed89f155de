"""The short routes, which start a run, call an entity, wait for a result and send a signal, with plain JSON bodies."""

import json
import time
from typing import Any

from starlette.responses import JSONResponse, Response

from perdure._shared import limits, validation
from perdure._shared.enums import ErrorCode
from perdure._shared.errors import InvalidRequest, Unavailable
from perdure.v1 import entity_service_pb2, pipeline_pb2, run_pb2
from perdure.v1 import run_service_pb2 as wire
from perdure_server.views.reader import ViewReader
from perdure_server.views.runs import unfit_input
from perdure_server.views.waiting import waiting_on
from perdure_server.web.api import bodies, responses
from perdure_server.web.api.api_request import ApiRequest, seconds_of

_DEFAULT_WAIT, _LONGEST_WAIT = 30, 3600
_ENDED = (run_pb2.RUN_STATUS_COMPLETED, run_pb2.RUN_STATUS_FAILED, run_pb2.RUN_STATUS_CANCELLED)
_IF_OPEN = ("fail", "use", "queue", "replace")


async def start(req: ApiRequest, name: str) -> Response:
    await req.authenticate("StartRun")
    options = req.options("wait", "key", "if_open", "delay")
    if "key" in options:
        validation.check_name(options["key"], "key")
    if options.get("if_open", "fail") not in _IF_OPEN:
        raise InvalidRequest(f"if_open must be one of {', '.join(_IF_OPEN)}")

    wait = _wait_of(options)
    request = wire.StartRunRequest(idempotency_key=_idempotency_key(req), **_trace_of(req))
    pipeline = request.pipeline
    pipeline.name, pipeline.key = name, options.get("key", "")
    pipeline.delay_seconds = seconds_of(options, "delay", 0)
    if "if_open" in options:
        pipeline.MergeFrom(pipeline_pb2.Pipeline(if_open=f"IF_OPEN_{options['if_open'].upper()}"))
    pipeline.stages.add(
        name=name, handler=name, input_json=bodies.as_json(await req.body(limits.PAYLOAD_BYTES))
    )
    return await _result_of_new(req, (await req.call("StartRun", request)).run_id, wait)


async def call_entity(req: ApiRequest, name: str, key: str, method: str) -> Response:
    await req.authenticate("CallEntity")
    options = req.options("wait", "delay")
    wait, request = _wait_of(options), entity_service_pb2.CallEntityRequest(**_trace_of(req))
    call = request.call
    call.entity.name, call.entity.key, call.method = name, key, method
    call.id, call.delay_seconds = _idempotency_key(req), seconds_of(options, "delay", 0)
    request.input_json = bodies.as_json(await req.body(limits.PAYLOAD_BYTES))
    return await _result_of_new(req, (await req.call("CallEntity", request)).run_id, wait)


async def result(req: ApiRequest, run_id: str) -> Response:
    await req.authenticate("GetResult")
    return await _result(req, run_id, _wait_of(req.options("wait")))


async def signal(req: ApiRequest, run_id: str, name: str) -> Response:
    if req.is_signed:
        await req.authenticate_address(run_id, "signals", name)
    else:
        await req.authenticate("SignalRun")
        req.options()
    payload = bodies.as_json_or_form(
        await req.body(limits.PAYLOAD_BYTES), req.http.headers.get("content-type", "")
    )
    payload = bodies.with_parameters(payload, req.added_parameters())
    request = wire.SignalRunRequest(run_id=run_id, name=name, payload_json=payload, id=_idempotency_key(req))
    reply = await req.call("SignalRun", request)
    return JSONResponse({"result": wire.SignalResult.Name(reply.result).removeprefix("SIGNAL_RESULT_")})


async def _result_of_new(req: ApiRequest, run_id: str, seconds: float) -> Response:
    """Wait for the result of a run that this request has started.

    An outage is answered as if the run were still open, since after an error the caller would start a second run.
    """
    try:
        return await _result(req, run_id, seconds)
    except Unavailable as error:
        return await _still_open(req, run_id, "RUNNING", str(error))


async def _result(req: ApiRequest, run_id: str, seconds: float) -> Response:
    reply = await req.unless_disconnected(_await_result(req, run_id, seconds))
    headers = {"Perdure-Run-Id": run_id}
    about = {"run_id": run_id, "status": run_pb2.RunStatus.Name(reply.status).removeprefix("RUN_STATUS_")}

    match reply.status:
        case run_pb2.RUN_STATUS_COMPLETED:
            return responses.json_text(reply.output_json or "null", headers)
        case run_pb2.RUN_STATUS_FAILED:
            error = reply.error
            failure = {"code": error.code, "message": error.message, "stage": reply.failed_stage}
            is_invalid = error.code == ErrorCode.VALIDATION_ERROR
            is_callers_fault = is_invalid and await req.backend.view(
                req.caller, unfit_input.has_failed_run, run_id
            )
            status = 400 if is_callers_fault else 422
            # The details are passed on as they are stored, since Python can't read and write all valid JSON.
            fields = json.dumps(about | failure, ensure_ascii=False).removesuffix("}")
            return responses.json_text(
                f'{fields}, "details": {error.details_json or "null"}}}', headers, status
            )
        case run_pb2.RUN_STATUS_CANCELLED:
            return JSONResponse(
                about | {"code": "CANCELLED", "message": f"run {run_id} was cancelled"}, 409, headers
            )
    return await _still_open(
        req, run_id, about["status"], await req.backend.view(req.caller, _waiting_on, run_id)
    )


async def _still_open(req: ApiRequest, run_id: str, status: str, reason: str) -> Response:
    url = f"{await req.backend.public_url()}/api/runs/{run_id}"
    body = {"run_id": run_id, "status": status, "url": url, "waiting_on": reason}
    return JSONResponse(body, 202, {"Perdure-Run-Id": run_id, "Location": url})


async def _await_result(req: ApiRequest, run_id: str, seconds: float) -> wire.GetResultResponse:
    deadline = time.monotonic() + seconds
    while True:
        request = wire.GetResultRequest(run_id=run_id, wait_seconds=max(deadline - time.monotonic(), 0))
        reply: wire.GetResultResponse = await req.wait("GetResult", request)
        if reply.status in _ENDED or time.monotonic() >= deadline:
            return reply


def _waiting_on(reader: ViewReader, run_id: str) -> str:
    return waiting_on.of_run(reader, reader.run(run_id))


def _idempotency_key(req: ApiRequest) -> str:
    """The header's standard puts its value in quotes, which most senders leave out."""
    given = req.http.headers.get("idempotency-key", "")
    key = given[1:-1] if len(given) > 1 and given[0] == given[-1] == '"' else given
    validation.check_text(key := key.encode("latin-1").decode(errors="backslashreplace"), "Idempotency-Key")
    return key


def _trace_of(req: ApiRequest) -> dict[str, Any]:
    return {name: req.http.headers.get(name, "") for name in ("traceparent", "tracestate")}


def _wait_of(options: dict[str, str]) -> float:
    return seconds_of(options, "wait", _DEFAULT_WAIT, _LONGEST_WAIT)

"""Refuses what a newer caller has asked for and this server would otherwise ignore.

`parsing.scan` finds the unknown fields and enum values in a request. Usually the whole request is then refused.
But three RPCs carry a batch of independent items, and a worker retries a batch until it is answered. There only
the affected items are refused, so that they cannot block the others.
"""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from google.protobuf.message import Message
from grpc import StatusCode

from perdure._shared import limits, validation
from perdure._shared.enums import ErrorCode
from perdure._shared.errors import InvalidRequest
from perdure.v1 import run_service_pb2 as run_wire
from perdure.v1 import worker_service_pb2 as worker_wire
from perdure_server.rpc.parsing import Item

# Serves a request of the named RPC for the same caller.
Call = Callable[[str, Message], Awaitable[Any]]
Reasons = Mapping[int, str]


async def serve_the_rest(call: Call, method: str, request: Any, unknown: Mapping[Item, str]) -> Message:
    """Refuse the items that have unknown fields and serve the others, or raise if the request is refused whole."""
    field, serve = _BATCHES.get(method, (None, None))
    reasons = {}
    for item, reason in unknown.items():
        if (method, item.field) == ("ReportResults", "lease"):
            # The results still count. The worker gets this refusal from its next Lease call.
            request.ClearField("lease")
        elif item.field == field:
            reasons[item.position] = reason
        else:
            raise InvalidRequest(reason)

    assert serve is not None
    return await serve(call, request, reasons)


async def _report(call: Call, request: worker_wire.ReportResultsRequest, reasons: Reasons) -> Message:
    for index, reason in reasons.items():
        result = request.results[index]
        result.CopyFrom(_refused(result.lease_token, result.notes, reason, is_turn=result.HasField("turn")))

    response: worker_wire.ReportResultsResponse = await call("ReportResults", request)
    for index, reason in reasons.items():
        # What was accepted is the replacement. The worker must not take its own result for stored.
        if (answer := response.answers[index]).verdict == worker_wire.VERDICT_ACCEPTED:
            answer.verdict, answer.message = worker_wire.VERDICT_INVALID, reason
    return response


async def _heartbeat(call: Call, request: worker_wire.HeartbeatRequest, reasons: Reasons) -> Message:
    """Fail the affected attempts first. The heartbeat's answer then tells the worker to stop their handlers."""
    report = worker_wire.ReportResultsRequest()
    for index, reason in reasons.items():
        renewal = request.leases[index]
        report.results.append(_refused(renewal.lease_token, renewal.notes, reason, is_turn=False))
        renewal.ClearField("notes")

    await call("ReportResults", report)
    response: Message = await call("Heartbeat", request)
    return response


def _refused(lease_token: str, notes: worker_wire.Notes, reason: str, *, is_turn: bool) -> worker_wire.Result:
    """Make the result that ends a refused attempt. A workflow only stalls, so it goes on after an upgrade."""
    result = worker_wire.Result(
        lease_token=lease_token, notes={"logs": notes.logs, "secrets_json": notes.secrets_json}
    )
    if is_turn:
        result.turn.stalled = reason
    else:
        result.failure.code, result.failure.message = ErrorCode.VALIDATION_ERROR, reason
    return result


async def _start_runs(call: Call, request: run_wire.StartRunsRequest, reasons: Reasons) -> Message:
    validation.check_count(len(request.requests), limits.STARTS_PER_CALL, "requests")
    known = [each for index, each in enumerate(request.requests) if index not in reasons]
    answers = iter((await call("StartRuns", run_wire.StartRunsRequest(requests=known))).answers)

    response = run_wire.StartRunsResponse()
    for index in range(len(request.requests)):
        if index in reasons:
            response.answers.add(
                refused={"code": StatusCode.INVALID_ARGUMENT.value[0], "message": reasons[index]}
            )
        else:
            response.answers.append(next(answers))
    return response


# For each RPC that carries a batch: the repeated field of its items, and what serves a batch with some refused.
_BATCHES: dict[str, tuple[str, Callable[[Call, Any, Reasons], Awaitable[Message]]]] = {
    "ReportResults": ("results", _report),
    "Heartbeat": ("leases", _heartbeat),
    "StartRuns": ("requests", _start_runs),
}

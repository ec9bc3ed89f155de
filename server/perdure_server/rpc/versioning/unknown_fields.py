"""Refuses what a newer caller has asked for and this server would otherwise ignore.

`parsing.scan` finds the unknown fields and enum values in a request. Usually the whole request is then refused. But
three RPCs carry a batch of independent items, and a worker retries a batch until it is answered. In those RPCs only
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
            # Only the request for more tasks has an unknown field. Drop that request and store the results. The
            # worker gets the refusal from its next Lease call.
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
        is_turn = result.HasField("turn") or result.HasField("local_step")
        replacement = _refused(result.lease_token, result.notes, reason, is_turn=is_turn)
        if result.HasField("patch"):
            # The log lines are kept, so the secrets in the patch must still be masked.
            replacement.patch.CopyFrom(result.patch)
        result.CopyFrom(replacement)

    response: worker_wire.ReportResultsResponse = await call("ReportResults", request)
    for index, reason in reasons.items():
        # The server accepted the substitute from `_refused`, not the worker's own result. Tell the worker that its
        # result was invalid.
        if (answer := response.answers[index]).verdict == worker_wire.VERDICT_ACCEPTED:
            answer.verdict, answer.message = worker_wire.VERDICT_INVALID, reason
    return response


async def _heartbeat(call: Call, request: worker_wire.HeartbeatRequest, reasons: Reasons) -> Message:
    """Fail the attempts whose renewals have unknown fields, and then serve the heartbeat.

    In that order, the heartbeat's answer tells the worker to stop the handlers of those attempts.
    """
    report = worker_wire.ReportResultsRequest()
    for index, reason in reasons.items():
        renewal = request.leases[index]
        report.results.append(_refused(renewal.lease_token, renewal.notes, reason, is_turn=False))
        renewal.ClearField("notes")

    await call("ReportResults", report)
    response: Message = await call("Heartbeat", request)
    return response


def _refused(lease_token: str, notes: worker_wire.Notes, reason: str, *, is_turn: bool) -> worker_wire.Result:
    """Return the result to store for an attempt whose worker sent an unknown field.

    A handler's attempt fails. A workflow's turn only stalls, so the workflow goes on once the server is upgraded.
    """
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


# Maps each RPC that carries a batch to the name of the repeated field that has its items, and to the function that
# refuses some of those items and serves the rest.
_BATCHES: dict[str, tuple[str, Callable[[Call, Any, Reasons], Awaitable[Message]]]] = {
    "ReportResults": ("results", _report),
    "Heartbeat": ("leases", _heartbeat),
    "StartRuns": ("requests", _start_runs),
}

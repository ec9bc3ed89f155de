"""The names that the SDK and the server both derive for entities, and for a workflow's requests to other runs."""

import hashlib

from perdure._shared import limits, validation
from perdure._shared.errors import InvalidRequest
from perdure.v1.run_request_pb2 import EntityCall, EntityId, RunRequest
from perdure.v1.worker_service_pb2 import Result

_HANDLER_PREFIX = "entity:"
# What views show in place of a method's name, for the call that deletes an entity.
DELETE = "(delete)"


def entity_handler(name: str) -> str:
    """Return the name of the workflow that a worker offers in order to serve this entity."""
    return _HANDLER_PREFIX + name


def check_entity_name(name: str) -> None:
    validation.check_name(name, "the entity's name")
    longest = limits.NAME_LENGTH - len(_HANDLER_PREFIX)
    if len(name) > longest:
        raise InvalidRequest(f"the entity's name has {len(name)} characters, over the limit of {longest}")


def check_entity(entity: EntityId) -> None:
    check_entity_name(entity.name)
    validation.check_name(entity.key, "the entity's key")


def check_entity_call(call: EntityCall) -> None:
    check_entity(call.entity)
    if not call.delete:
        validation.check_name(call.method, "method")
    validation.check_text(call.id, "id")
    validation.check_seconds(call.delay_seconds, "delay", zero_allowed=True)


def method_of(call: EntityCall) -> str:
    return DELETE if call.delete else call.method


def check(request: RunRequest) -> None:
    match request.WhichOneof("request"):
        case "start":
            validation.check_text(request.start.idempotency_key, "idempotency_key")
        case "signal" | "call" as kind:
            message = getattr(request, kind)
            validation.check_name(message.run_id, "the run id")
            validation.check_name(message.name, f"the {kind}'s name")
            validation.check_text(message.id, "id")
        case "cancel" | "result_of":
            validation.check_name(request.cancel.run_id or request.result_of, "the run id")
        case "call_entity" | "send_to_entity" as kind:
            check_entity_call(getattr(request, kind))
        case "state_of":
            check_entity(request.state_of)
        case _:
            raise InvalidRequest("run_request asks for nothing")


def describe(request: RunRequest) -> str:
    """Return the target of the request's step, by which a replay checks that the code makes the same request.

    Histories store this text, so it must never change.
    """
    match request.WhichOneof("request"):
        case "signal" | "call" as kind:
            return f"{kind} {getattr(request, kind).name} of run {getattr(request, kind).run_id}"
        case "cancel":
            return f"cancel run {request.cancel.run_id}"
        case "result_of":
            return f"the result of run {request.result_of}"
        case "call_entity" | "send_to_entity" as kind:
            call = getattr(request, kind)
            return f"{kind.partition('_')[0]} {call.entity.name}[{call.entity.key}].{method_of(call)}"
        case "state_of":
            return f"the state of {request.state_of.name}[{request.state_of.key}]"
    return ""


def only_reads(request: RunRequest) -> bool:
    return request.WhichOneof("request") in ("result_of", "state_of")


def ends_call(result: Result) -> bool:
    """Return whether a turn's result says that the entity's method has returned or raised."""
    return result.turn.WhichOneof("end") in ("output_json", "failure")


def state_digest(state_json: str, hints: str) -> str:
    """Return `EarlyResult.state_digest` for an entity's state."""
    return hashlib.sha256(f"{state_json}\0{hints}".encode()).hexdigest()

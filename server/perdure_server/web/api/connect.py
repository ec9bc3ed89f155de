"""Serves every unary RPC at `POST /perdure.v1.Service/Method`, as the Connect protocol has it.

A request is converted to its binary form, and is then served as a gRPC call is, under the same roles and limits.
"""

import asyncio
import json
import re
from collections import Counter
from collections.abc import Callable
from itertools import count
from typing import Any, TypeVar

from google.protobuf import json_format
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from starlette.responses import Response

from perdure._shared import limits, truncation, validation, versions
from perdure._shared.errors import AlreadyExists, Conflict, InvalidRequest, Overloaded, PerdureError
from perdure._shared.grpc_options import SERVICES
from perdure_server.rpc.calls import CallSource
from perdure_server.rpc.versioning import caller_version
from perdure_server.web.api import bodies, responses
from perdure_server.web.api.api_request import COMPRESSED, ApiRequest

T = TypeVar("T")

RPCS = {(service.full_name, method.name): method for service in SERVICES for method in service.methods}

_JSON, _BINARY = "application/json", "application/proto"
# This is enough for a payload of the largest size, which grows when it is written as a JSON string.
_BODY_BYTES = 8 * limits.MIB
_MOST_OBJECTS = 50_000
_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
# Larger messages are converted on another thread, so that the event loop goes on serving.
_SMALL_BYTES = 16 * limits.KIB
# The errors to which the protocol gives another status than the rest of the API does. The first match decides.
_STATUSES = [(AlreadyExists, 409), (Conflict, 400), (Overloaded, 429)]


async def serve(req: ApiRequest, service: str, name: str) -> Response:
    if (rpc := RPCS.get((service, name))) is None:
        message = f"there is no method {truncation.quoted(f'{service}/{name}')}; /api/openapi.json lists them"
        return responses.error(404, "unimplemented", message)
    await req.authenticate(name)
    if req.is_compressed:
        return responses.error(501, "unimplemented", COMPRESSED, {"Accept-Encoding": "identity"})
    if (media_type := bodies.media_type(req.http.headers.get("content-type", ""))) not in (_JSON, _BINARY):
        message = f"send the request with the header Content-Type: {_JSON}"
        return responses.error(415, "invalid_argument", message, {"Accept-Post": f"{_JSON}, {_BINARY}"})

    seconds, data = _timeout(req), await req.body(_BODY_BYTES)
    if media_type == _JSON:
        data = await _converted(req, _from_json, rpc, data)
    try:
        async with asyncio.timeout(seconds):
            reply = await req.unless_disconnected(_call(req, name, data))
    except TimeoutError:
        return responses.error(504, "deadline_exceeded", "the call took longer than its Connect-Timeout-Ms")
    except PerdureError as error:
        return responses.refusal(
            error, next((status for kind, status in _STATUSES if isinstance(error, kind)), None)
        )
    return Response(
        await _converted(req, _to_json, rpc, reply) if media_type == _JSON else reply, media_type=media_type
    )


async def _call(req: ApiRequest, method: str, data: bytes) -> bytes:
    # No release before this one served HTTP, so a caller that states no version is taken to be current.
    headers = {versions.PROTOCOL_HEADER: str(versions.PROTOCOL), **req.http.headers}
    source = CallSource(req.digest, req.peer, caller_version.from_metadata(headers))
    call = await req.shared.calls.admit(req.caller, source, method, data)
    try:
        return await req.shared.calls.serve(call)
    finally:
        call.release()


def _timeout(req: ApiRequest) -> float | None:
    if (text := req.http.headers.get("connect-timeout-ms")) is None:
        return None
    if not (text.isascii() and text.isdigit() and len(text) <= 10):
        raise InvalidRequest("Connect-Timeout-Ms must be a whole number, of at most ten digits")
    return int(text) / 1000


async def _converted(
    req: ApiRequest, convert: Callable[[MethodDescriptor, bytes], bytes], rpc: MethodDescriptor, data: bytes
) -> bytes:
    if len(data) <= _SMALL_BYTES:
        return convert(rpc, data)
    with await req.shared.conversions.take(req.caller.fairness_key):
        return await asyncio.to_thread(convert, rpc, data)


def _from_json(rpc: MethodDescriptor, body: bytes) -> bytes:
    objects = count(1)

    def checked(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        validation.check_count(next(objects), _MOST_OBJECTS, "the objects in the body")
        if len(fields := dict(pairs)) < len(pairs):
            ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
            raise InvalidRequest(f"the body has the field {truncation.quoted(name)} twice")
        return fields

    try:
        fields = json.loads(bodies.text_of(body) or "{}", object_pairs_hook=checked)
        if not isinstance(fields, dict):
            raise InvalidRequest("the body must be a JSON object")
        if _SURROGATE_ESCAPE.search(body):
            # This raises for a lone surrogate, which is not text, and which protobuf does not always refuse cleanly.
            json.dumps(fields, ensure_ascii=False).encode()
        request: Message = json_format.ParseDict(fields, GetMessageClass(rpc.input_type)())
    except InvalidRequest:
        raise
    except json_format.ParseError as error:
        raise InvalidRequest(f"the body is not a valid {rpc.input_type.name}: {_explained(error)}") from None
    except (ValueError, OverflowError, RecursionError) as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None
    return request.SerializeToString()


def _explained(error: json_format.ParseError) -> str:
    text = " ".join(str(error).split())
    hint = "; a field whose name ends in Json takes JSON text, as a string" if "Json field" in text else ""
    return truncation.cut(text, limits.KIB) + hint


def _to_json(rpc: MethodDescriptor, reply: bytes) -> bytes:
    fields = json_format.MessageToDict(GetMessageClass(rpc.output_type).FromString(reply))
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()

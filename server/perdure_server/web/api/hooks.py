"""Serves `POST /hooks/APPLICATION/NAME`: verifies a delivery, stores its start, and only then answers."""

import time
from contextlib import suppress
from typing import Any

from starlette.responses import JSONResponse, Response

from perdure._shared import limits, truncation, validation
from perdure._shared.enums import Role
from perdure._shared.errors import InvalidRequest, NotFound, PerdureError, Unavailable
from perdure.v1 import web_service_pb2 as wire
from perdure_server.core import json_paths, webhooks
from perdure_server.engine.commands.webhook_commands import Deliver, ListDelivery
from perdure_server.rpc.auth import webhook_signatures
from perdure_server.rpc.auth.access import Caller
from perdure_server.store.queries import webhooks as stored
from perdure_server.views.reader import ViewReader
from perdure_server.web.api import bodies
from perdure_server.web.api.api_request import ApiRequest

_ID_BYTES, _REASON_BYTES = 300, 600


async def receive(req: ApiRequest, app: str, name: str) -> Response:
    caller = req.keyless_caller(app, Role.OPERATOR)
    with await req.shared.verifications.take(req.peer):
        webhook = await req.backend.view(caller, _find, name)

    delivery = wire.Delivery()
    try:
        response = await _accept(req, caller, webhook, delivery)
    except Unavailable:
        raise
    except PerdureError as error:
        delivery.outcome = wire.DELIVERY_OUTCOME_REFUSED
        delivery.reason = truncation.cut(str(error), _REASON_BYTES)
        # Anyone can cause a refusal, so in a flood only some are listed.
        with suppress(Unavailable), req.shared.refusals.take_now(req.peer, 1):
            await req.backend.ask(caller, ListDelivery(app, name, delivery))
        raise

    with suppress(Unavailable):
        await req.backend.ask(caller, ListDelivery(app, name, delivery))
    return response


def _find(reader: ViewReader, name: str) -> wire.Webhook:
    validation.check_text(reader.app, "the application's name")
    validation.check_text(name, "the webhook's name")
    if (webhook := stored.find(reader.connection, reader.app, name)) is None:
        raise NotFound("there is no such webhook; the address is /hooks/APPLICATION/NAME")
    return webhook


async def _accept(
    req: ApiRequest, caller: Caller, webhook: wire.Webhook, delivery: wire.Delivery
) -> Response:
    """Act on the request, and describe in `delivery` what became of it."""
    headers, raw = req.http.headers, await req.body(limits.PAYLOAD_BYTES)
    webhook_signatures.verify(webhook, headers, raw, time.time())
    req.admit(caller)

    text = _json_of(raw, webhook, headers.get("content-type", ""))
    body = json_paths.DECODER.decode(text)
    delivery_id = webhook_signatures.delivery_id(webhook, headers, raw, body)
    delivery.id = truncation.cut(ascii(delivery_id)[1:-1], _ID_BYTES)
    if (answer := _answer_to_check(webhook, req, body)) is not None:
        delivery.outcome = wire.DELIVERY_OUTCOME_IGNORED
        delivery.reason = "the provider was checking the address"
        return JSONResponse(answer)

    req.backend.writer.admit(caller.fairness_key)
    start = Deliver(caller.app, webhook.name, delivery_id, webhooks.pipeline_for(webhook, text, body))
    reply = await req.backend.ask(caller, start)
    delivery.run_id = reply.run_id
    if reply.existed and not start.is_duplicate and not webhook.signal:
        delivery.reason = "the key had an open run and if_open is 'use', so the body was not used"
    elif req.http.query_params and not start.is_duplicate:
        delivery.reason = "no signature covers the address's parameters, so they were not used"
    delivery.outcome = (
        wire.DELIVERY_OUTCOME_DUPLICATE if start.is_duplicate else wire.DELIVERY_OUTCOME_ACCEPTED
    )
    if webhook.verify == wire.SIGNATURE_SCHEME_SLACK:
        # Slack would show a body to the user, or take it as an error in a form.
        return Response()
    return JSONResponse({"run_id": delivery.run_id, "duplicate": start.is_duplicate})


def _json_of(raw: bytes, webhook: wire.Webhook, content_type: str) -> str:
    """Return the delivery's body as JSON text.

    GitHub, by default, and Slack, for some requests, send their JSON as the one field of a form.
    """
    if not (text := bodies.as_json_or_form(raw, content_type)):
        raise InvalidRequest("the body is empty, so it is not valid JSON")
    if raw.startswith(b"payload=") and webhook.verify in (
        wire.SIGNATURE_SCHEME_GITHUB,
        wire.SIGNATURE_SCHEME_SLACK,
    ):
        return bodies.as_json(str(json_paths.DECODER.decode(text)["payload"]).encode()) or "null"
    return text


def _answer_to_check(webhook: wire.Webhook, req: ApiRequest, body: Any) -> dict[str, str] | None:
    """Return the answer if the request is no event, and only checks that the address works."""
    if webhook.verify == wire.SIGNATURE_SCHEME_GITHUB and req.http.headers.get("x-github-event") == "ping":
        return {}
    if (
        webhook.verify == wire.SIGNATURE_SCHEME_SLACK
        and isinstance(body, dict)
        and body.get("type") == "url_verification"
    ):
        return {"challenge": str(body.get("challenge", "")).encode(errors="replace").decode()}
    return None

"""`client.webhooks`: addresses on the server that turn a provider's signed requests into runs."""

import builtins
from dataclasses import KW_ONLY, dataclass, field
from datetime import UTC, datetime
from typing import Literal

from perdure._client.drivers import AsyncDriver, BlockingDriver, Call, CallSequence, SubClient, operation
from perdure._client.request_ids import request_id
from perdure._client.wire_enums import member_of, name_of
from perdure._definitions.stage import HandlerOrName, handler_name
from perdure._definitions.start_options import if_open_number
from perdure._payloads.codec import revealed
from perdure._shared import validation
from perdure._shared.enums import DeliveryOutcome
from perdure._shared.errors import InvalidRequest, NotFound
from perdure.v1 import pipeline_pb2
from perdure.v1 import web_service_pb2 as wire

_SCHEMES = ("standard", "stripe", "github", "slack", "hmac")


@dataclass(frozen=True)
class Webhook:
    """Starts `start` for each delivery that a provider has signed with `secret`. The body is the run's input.

    - `verify` names the provider's way of signing.
    - `key` is a dotted path into the body, such as "data.object.id", whose value becomes the run's key.
    - `signal` also sends the body as a signal of this name, to the key's open run or else to the new one.
    - `if_open` is as in `Client.start`. The default is "use" with `signal`, and otherwise "queue".
    - `signature_header` and `id_header` are for "hmac". The defaults are X-Signature and X-Delivery-Id.
    """

    name: str
    _: KW_ONLY
    verify: Literal["standard", "stripe", "github", "slack", "hmac"]
    secret: str = field(repr=False)
    start: HandlerOrName
    key: str | None = None
    signal: str | None = None
    if_open: Literal["fail", "use", "queue", "replace"] | None = None
    signature_header: str | None = None
    id_header: str | None = None


@dataclass(frozen=True)
class WebhookView:
    """A `Webhook` without its secret, and with the `url` to give the provider."""

    name: str
    url: str
    verify: str
    start: str
    key: str | None
    signal: str | None
    if_open: str | None
    signature_header: str | None
    id_header: str | None


@dataclass(frozen=True)
class DeliveryView:
    """A request that a webhook has received. `id` is the provider's, and `reason` says why it started nothing."""

    time: datetime
    outcome: DeliveryOutcome
    id: str | None
    run_id: str | None
    reason: str | None


class BaseWebhooks(SubClient):
    """What `Webhooks` and `AsyncWebhooks` share."""

    @operation
    def put(self, webhook: Webhook) -> CallSequence[WebhookView]:
        """Create or replace the webhook with this name. When this returns, every server accepts its deliveries."""
        request = wire.PutWebhookRequest(webhook=_message(webhook), request_id=request_id())
        return _view((yield Call("PutWebhook", request)).view)

    @operation
    def list(self) -> CallSequence[builtins.list[WebhookView]]:
        """Return every webhook, in order of name."""
        return (yield from _all())

    @operation
    def get(self, name: str) -> CallSequence[WebhookView]:
        """Return the webhook with this name. Raise `NotFound` if there is no such webhook."""
        for webhook in (yield from _all()):
            if webhook.name == name:
                return webhook
        raise NotFound(f"there is no webhook {name!r}")

    @operation
    def deliveries(self, name: str) -> CallSequence[builtins.list[DeliveryView]]:
        """Return the webhook's latest 100 deliveries and its latest 100 refusals, newest first."""
        validation.check_name(name, "name")
        reply = yield Call("ListDeliveries", wire.ListDeliveriesRequest(name=name))
        return [_delivery(each) for each in reply.deliveries]

    @operation
    def delete(self, name: str) -> CallSequence[None]:
        """Remove a webhook. The runs that it has started go on."""
        validation.check_name(name, "name")
        yield Call("DeleteWebhook", wire.DeleteWebhookRequest(name=name, request_id=request_id()))


class Webhooks(BaseWebhooks, BlockingDriver):
    """A client's webhooks."""


class AsyncWebhooks(BaseWebhooks, AsyncDriver):
    """`Webhooks` whose methods are awaited."""


def _all() -> CallSequence[list[WebhookView]]:
    return [_view(each) for each in (yield Call("ListWebhooks", wire.ListWebhooksRequest())).webhooks]


def _message(webhook: Webhook) -> wire.Webhook:
    if not isinstance(webhook, Webhook):
        raise InvalidRequest(f"expected a Webhook(name, ...), not a {type(webhook).__name__}")
    validation.check_name(webhook.name, "name")
    # The value is not quoted, since it could be the secret in the wrong place.
    if webhook.verify not in _SCHEMES:
        raise InvalidRequest(f"verify must be one of {', '.join(_SCHEMES)}")
    if not isinstance(secret := revealed(webhook.secret), str):
        raise InvalidRequest(f"secret must be a string, not {type(secret).__name__}")
    if validation.CONTROL_CHARACTERS.search(secret.strip()):
        raise InvalidRequest("secret has a control character, such as a line break, inside it")

    optional = {name: getattr(webhook, name) for name in ("key", "signal", "signature_header", "id_header")}
    for name, value in optional.items():
        if value is not None:
            validation.check_name(value, name)
    return wire.Webhook(
        name=webhook.name,
        verify=f"SIGNATURE_SCHEME_{webhook.verify.upper()}",
        secret=secret,
        start=handler_name(webhook.start),
        if_open=None if webhook.if_open is None else if_open_number(webhook.if_open),
        **optional,
    )


def _view(view: wire.WebhookView) -> WebhookView:
    webhook = view.webhook
    return WebhookView(
        webhook.name,
        view.url,
        verify=name_of(wire.SignatureScheme, webhook.verify).lower(),
        start=webhook.start,
        key=webhook.key or None,
        signal=webhook.signal or None,
        if_open=name_of(pipeline_pb2.IfOpen, webhook.if_open).lower() if webhook.if_open else None,
        signature_header=webhook.signature_header or None,
        id_header=webhook.id_header or None,
    )


def _delivery(delivery: wire.Delivery) -> DeliveryView:
    return DeliveryView(
        delivery.time.ToDatetime(UTC),
        member_of(DeliveryOutcome, wire.DeliveryOutcome, delivery.outcome),
        delivery.id or None,
        delivery.run_id or None,
        delivery.reason or None,
    )

"""Reads webhooks, without their secrets, and their deliveries."""

from urllib.parse import quote

from perdure._shared import validation
from perdure._shared.errors import NotFound
from perdure._shared.truncation import quoted
from perdure.v1 import web_service_pb2 as wire
from perdure_server.store.queries import webhooks as stored
from perdure_server.views.reader import ViewReader


def view_of(app: str, webhook: wire.Webhook, public_url: str) -> wire.WebhookView:
    view = wire.WebhookView(webhook=webhook, url=f"{public_url}/hooks/{quote(app, safe='')}/{webhook.name}")
    view.webhook.ClearField("secret")
    return view


def list_webhooks(reader: ViewReader, public_url: str) -> wire.ListWebhooksResponse:
    found = stored.of_app(reader.connection, reader.app)
    return wire.ListWebhooksResponse(webhooks=[view_of(reader.app, each, public_url) for each in found])


def list_deliveries(reader: ViewReader, request: wire.ListDeliveriesRequest) -> wire.ListDeliveriesResponse:
    validation.check_name(request.name, "name")
    if stored.find(reader.connection, reader.app, request.name) is None:
        raise NotFound(f"there is no webhook {quoted(request.name)}")
    return wire.ListDeliveriesResponse(
        deliveries=stored.deliveries(reader.connection, reader.app, request.name)
    )

"""The list of webhooks, and the page of one webhook's deliveries."""

from starlette.responses import Response

from perdure._shared.errors import NotFound
from perdure.v1.web_service_pb2 import ListDeliveriesRequest, ListWebhooksRequest
from perdure_server.views.fleet.recent_deliveries import recent_deliveries
from perdure_server.web.dashboard.page_request import PageRequest

_PAGE = 20


async def webhooks(req: PageRequest) -> Response:
    listed = (await req.call("ListWebhooks", ListWebhooksRequest())).webhooks
    remaining = [view for view in listed if view.webhook.name > req.query.get("after", "")]
    names = [view.webhook.name for view in remaining[:_PAGE]]
    return await req.render(
        "webhooks.html",
        views=remaining[:_PAGE],
        recent=await req.view(recent_deliveries, names),
        next_token=names[-1] if remaining[_PAGE:] else "",
    )


async def webhook(req: PageRequest) -> Response:
    name = req.query.get("name", "")
    for view in (await req.call("ListWebhooks", ListWebhooksRequest())).webhooks:
        if view.webhook.name == name:
            listed = await req.call("ListDeliveries", ListDeliveriesRequest(name=name))
            return await req.render("webhook.html", view=view, deliveries=listed.deliveries)
    raise NotFound(f"there is no webhook {name!r}")

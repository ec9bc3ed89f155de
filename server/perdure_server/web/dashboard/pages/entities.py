"""The list of entities, an entity's page, and its state in full."""

from starlette.responses import Response

from perdure._shared import validation
from perdure._shared.errors import NotFound
from perdure.v1.entity_service_pb2 import ListEntitiesRequest
from perdure_server.views.fleet import entity_pages
from perdure_server.web.dashboard.page_request import PageRequest
from perdure_server.web.dashboard.pages.blobs import payload_or_its_blobs

_PAGE = 50


async def entities(req: PageRequest) -> Response:
    name, prefix = req.query.get("name", ""), req.query.get("prefix", "")
    request = ListEntitiesRequest(
        name=name, key_prefix=prefix, page_size=_PAGE, page_token=req.query.get("after")
    )
    return await req.render(
        "entities.html",
        name=name,
        prefix=prefix,
        listed=await req.call("ListEntities", request),
        names=await req.view(entity_pages.first_names, None),
    )


async def entity(req: PageRequest) -> Response:
    return await req.render(
        "entity.html", entity=await req.view(entity_pages.read_entity_page, _address(req))
    )


async def state(req: PageRequest) -> Response:
    stored = await req.view(entity_pages.read_state, _address(req))
    if not stored.HasField("summary"):
        raise NotFound("the entity has no state")
    return await payload_or_its_blobs(req, stored.state_json)


def _address(req: PageRequest) -> entity_pages.EntityAddress:
    name, key, call_id = (req.query.get(each, "") for each in ("name", "key", "call"))
    validation.check_text(call_id, "call")
    return entity_pages.EntityAddress(name, key, call_id)

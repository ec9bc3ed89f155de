"""The list of entities, an entity's page, and its state in full."""

from starlette.responses import Response

from perdure._shared import validation
from perdure._shared.errors import NotFound
from perdure.v1.entity_service_pb2 import ListEntitiesRequest, ListEntitiesResponse
from perdure_server.views.fleet import entity_pages
from perdure_server.web.dashboard.page_request import PageRequest, link, redirect
from perdure_server.web.dashboard.pages.blobs import payload_or_its_blobs

_PAGE = 50


async def entities(req: PageRequest) -> Response:
    name, prefix = req.query.get("name", ""), req.query.get("prefix", "")
    listed = await _list(req, name, prefix)
    # A name or a key may begin or end with a space, so they are trimmed only if they find nothing as they were typed.
    is_padded = (name, prefix) != (name.strip(), prefix.strip())
    if is_padded and name.strip() and not (listed.entities or listed.next_page_token or "after" in req.query):
        return redirect(link("/entities", name=name.strip(), prefix=prefix.strip()))
    return await req.render(
        "entities.html",
        name=name,
        prefix=prefix,
        listed=listed,
        names=await req.view(entity_pages.first_names, None),
    )


async def _list(req: PageRequest, name: str, prefix: str) -> ListEntitiesResponse:
    request = ListEntitiesRequest(
        name=name, key_prefix=prefix, page_size=_PAGE, page_token=req.query.get("after")
    )
    listed: ListEntitiesResponse = await req.call("ListEntities", request)
    return listed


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

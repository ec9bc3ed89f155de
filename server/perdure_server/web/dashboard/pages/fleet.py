"""The page of workers and their queues, and the page of policies."""

from starlette.responses import Response

from perdure._shared.errors import NotFound
from perdure.v1.policy_service_pb2 import ListPoliciesRequest
from perdure.v1.run_service_pb2 import ListWorkersRequest
from perdure_server.views.fleet.backlog import QueueView, backlog
from perdure_server.views.fleet.held_stages import Excerpt, held_by_route, held_queues
from perdure_server.views.fleet.hold_counts import MOST_CHECKED
from perdure_server.views.fleet.open_breakers import open_breakers
from perdure_server.views.fleet.versions import of_versioned_workflows
from perdure_server.views.fleet.waiting_runs import first_of_policies
from perdure_server.views.fleet.workers_and_keys import lately_offered
from perdure_server.web.dashboard.page_request import PageRequest

_ROUTES_SHOWN = 1_000
_HOLDS_PER_PAGE = 50


async def workers(req: PageRequest) -> Response:
    listed = await req.call("ListWorkers", ListWorkersRequest(page_token=req.query.get("after")))
    waiting = await req.view(backlog, None)
    queues = waiting.queues[:_ROUTES_SHOWN]

    assert req.caller is not None
    former = await req.view(lately_offered, None)
    known = {queue.handler for queue in waiting.queues}
    return await req.render(
        "workers.html",
        listed=listed,
        backlog=waiting,
        queues=[*queues, *(QueueView(name, 0, 0, 0) for name in sorted(former.keys() - known))],
        former=former,
        most_checked=MOST_CHECKED,
        overdue=req.backend.workers.overdue(req.caller.app),
        held=await req.view(held_by_route, [queue.route for queue in queues if queue.depth]),
        versions=await req.view(of_versioned_workflows, None),
    )


async def policies(req: PageRequest) -> Response:
    if name := req.query.get("name"):
        return await _holds_of_policy(req, name)

    listed = await req.call("ListPolicies", ListPoliciesRequest(page_token=req.query.get("after")))
    holding_runs = [view.policy.name for view in listed.policies if view.runs_waiting]
    return await req.render(
        "policies.html",
        listed=listed,
        held=await req.view(held_queues, Excerpt()),
        breakers=await req.view(open_breakers, Excerpt()),
        most_checked=MOST_CHECKED,
        first_waiting=await req.view(first_of_policies, holding_runs),
    )


async def _holds_of_policy(req: PageRequest, name: str) -> Response:
    page = max(req.number("page") or 1, 1)
    excerpt = Excerpt(name, (page - 1) * _HOLDS_PER_PAGE, _HOLDS_PER_PAGE)
    held = await req.view(held_queues, excerpt)
    if name not in held:
        raise NotFound(f"there is no policy {name!r} that limits stages")
    return await req.render(
        "policy_holds.html",
        name=name,
        page=page,
        held=held[name],
        breakers=(await req.view(open_breakers, excerpt)).get(name),
        most_checked=MOST_CHECKED,
    )

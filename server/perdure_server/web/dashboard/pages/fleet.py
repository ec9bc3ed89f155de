"""Workers with their handlers, and the policies that hold work back from them."""

from starlette.responses import Response

from perdure.v1.policy_service_pb2 import ListPoliciesRequest
from perdure.v1.run_service_pb2 import ListWorkersRequest
from perdure_server.views.fleet.backlog import backlog
from perdure_server.views.fleet.held_stages import held_queues
from perdure_server.web.dashboard.page_request import Visit


async def workers(visit: Visit) -> Response:
    listed = await visit.call("ListWorkers", ListWorkersRequest(page_token=visit.query.get("after")))
    return await visit.page("workers.html", listed=listed, backlog=await visit.view(backlog, None))


async def policies(visit: Visit) -> Response:
    listed = await visit.call("ListPolicies", ListPoliciesRequest(page_token=visit.query.get("after")))
    return await visit.page("policies.html", listed=listed, held=await visit.view(held_queues, None))

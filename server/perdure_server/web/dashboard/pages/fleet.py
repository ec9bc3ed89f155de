"""The page of workers and their queues, and the page of policies."""

from starlette.responses import Response

from perdure.v1.policy_service_pb2 import ListPoliciesRequest
from perdure.v1.run_service_pb2 import ListWorkersRequest
from perdure_server.views.fleet.backlog import backlog
from perdure_server.views.fleet.held_stages import held_queues
from perdure_server.views.fleet.versions import of_versioned_workflows
from perdure_server.views.fleet.waiting_runs import first_of_policies
from perdure_server.web.dashboard.page_request import PageRequest


async def workers(req: PageRequest) -> Response:
    listed = await req.call("ListWorkers", ListWorkersRequest(page_token=req.query.get("after")))
    return await req.render(
        "workers.html",
        listed=listed,
        backlog=await req.view(backlog, None),
        versions=await req.view(of_versioned_workflows, None),
    )


async def policies(req: PageRequest) -> Response:
    listed = await req.call("ListPolicies", ListPoliciesRequest(page_token=req.query.get("after")))
    holding_runs = [view.policy.name for view in listed.policies if view.runs_waiting]
    return await req.render(
        "policies.html",
        listed=listed,
        held=await req.view(held_queues, None),
        first_waiting=await req.view(first_of_policies, holding_runs),
    )

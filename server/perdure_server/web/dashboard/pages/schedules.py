"""Schedules, with their coming and past ticks."""

from starlette.responses import Response

from perdure._shared.errors import NotFound
from perdure.v1 import schedule_service_pb2 as wire
from perdure_server.web.dashboard.page_request import Visit, go_to, link

_UPCOMING = 5
_TICKS_PER_PAGE = 25
_METHODS = {"trigger": "TriggerSchedule", "pause": "PauseSchedule", "resume": "ResumeSchedule"}


async def schedules(visit: Visit) -> Response:
    listed = await visit.call("ListSchedules", wire.ListSchedulesRequest(page_token=visit.query.get("after")))
    return await visit.page("schedules.html", listed=listed)


async def schedule(visit: Visit) -> Response:
    name = visit.query.get("name")
    found = await visit.call("GetSchedule", wire.GetScheduleRequest(name=name, upcoming=_UPCOMING))
    past = wire.ListTicksRequest(name=name, page_size=_TICKS_PER_PAGE, page_token=visit.query.get("after"))
    return await visit.page(
        "schedule.html",
        schedule=found.schedule,
        upcoming=found.upcoming,
        past=await visit.call("ListTicks", past),
    )


async def act(visit: Visit) -> Response:
    action, name = visit.request.path_params["action"], visit.query.get("name")
    if action not in _METHODS or visit.form is None:
        raise NotFound("there is no such page")

    request = getattr(wire, f"{_METHODS[action]}Request")(name=name, request_id=visit.form.get("request_id"))
    response = await visit.call(_METHODS[action], request)
    if action == "trigger":
        return go_to(link(f"/runs/{response.run_id}", done=action))
    return go_to(link("/schedule", name=name))

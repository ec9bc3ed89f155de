"""The pages of schedules, with their upcoming and past ticks."""

from starlette.responses import Response

from perdure._shared.errors import NotFound
from perdure.v1 import schedule_service_pb2 as wire
from perdure_server.views.fleet.schedules import past_ticks
from perdure_server.web.dashboard.page_request import PageRequest, link, redirect

_UPCOMING = 5
_TICKS_PER_PAGE = 25
_METHODS = {"trigger": "TriggerSchedule", "pause": "PauseSchedule", "resume": "ResumeSchedule"}


async def schedules(req: PageRequest) -> Response:
    listed = await req.call("ListSchedules", wire.ListSchedulesRequest(page_token=req.query.get("after")))
    return await req.render("schedules.html", listed=listed)


async def schedule(req: PageRequest) -> Response:
    name = req.query.get("name")
    found = await req.call("GetSchedule", wire.GetScheduleRequest(name=name, upcoming=_UPCOMING))
    past = wire.ListTicksRequest(name=name, page_size=_TICKS_PER_PAGE, page_token=req.query.get("after"))
    return await req.render(
        "schedule.html",
        schedule=found.schedule,
        upcoming=found.upcoming,
        past=await req.view(past_ticks, past),
    )


async def act(req: PageRequest) -> Response:
    action, name = req.http.path_params["action"], req.query.get("name")
    if action not in _METHODS or req.form is None:
        raise NotFound("there is no such page")

    request = getattr(wire, f"{_METHODS[action]}Request")(name=name, request_id=req.form.get("request_id"))
    response = await req.call(_METHODS[action], request)
    if action == "trigger":
        return redirect(link(f"/runs/{response.run_id}", done=action))
    return redirect(link("/schedule", name=name))

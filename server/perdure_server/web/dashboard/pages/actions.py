"""What can be done to one run. Each action has a page with its form, which shows again if it is refused."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from starlette.datastructures import QueryParams
from starlette.responses import Response

from perdure._shared.errors import Conflict, InvalidRequest, NotFound, PerdureError, Unavailable
from perdure.v1 import run_pb2
from perdure.v1 import run_service_pb2 as wire
from perdure_server.views.reader import timestamp
from perdure_server.views.runs import run_views
from perdure_server.views.runs.stage_page import Place, detail
from perdure_server.web.dashboard import filters
from perdure_server.web.dashboard.formats import enum_name
from perdure_server.web.dashboard.page_request import Visit, go_to, link
from perdure_server.web.http_statuses import http_status


class Action(NamedTuple):
    method: str
    # The request's own fields, from the form.
    fields: Callable[[QueryParams], dict[str, Any]] = lambda _form: {}
    needs_stage: bool = False


def _text(form: QueryParams, name: str) -> str:
    """A browser sends the lines of a text area with CRLF."""
    return form.get(name, "").replace("\r\n", "\n").strip()


def _decision(comment_field: str, form: QueryParams) -> dict[str, Any]:
    began_at = filters.parse_time(form.get("began_at", ""), "began_at")
    return {"by": _text(form, "by"), comment_field: _text(form, "note"), "began_at": timestamp(began_at)}


_ACTIONS = {
    "approve": Action("ApproveStage", partial(_decision, "comment"), needs_stage=True),
    "reject": Action("RejectStage", partial(_decision, "reason"), needs_stage=True),
    "signal": Action(
        "SignalRun", lambda form: {"name": form.get("name"), "payload_json": _text(form, "payload")}
    ),
    "cancel": Action("CancelRun", lambda form: {"force": "force" in form}),
    "pause": Action("PauseRun"),
    "resume": Action("ResumeRun"),
    "rerun": Action("RerunStage", lambda form: {"force": "force" in form}),
    "skip": Action("SkipStage", needs_stage=True),
}


async def act(visit: Visit) -> Response:
    name = visit.request.path_params["action"]
    if name not in _ACTIONS:
        raise NotFound("there is no such page")
    visit.require(_ACTIONS[name].method)

    position = visit.number("stage")
    if position is None and _ACTIONS[name].needs_stage:
        raise InvalidRequest(f"{name} needs a stage")
    run, stage = await _read(visit, position)

    refusal = None
    if visit.form is not None:
        try:
            done = await _do(visit, name, visit.form, stage.name if stage else "")
            return go_to(link(f"/runs/{visit.run_id}", done=done))
        except (InvalidRequest, Conflict, Unavailable) as error:
            refusal = error
            run, stage = await _read(visit, position)

    return await visit.page(
        "action.html",
        http_status(refusal) if refusal else 200,
        action=name,
        run=run,
        stage=stage,
        typed=visit.form or visit.query,
        error=refusal and str(refusal),
        **(await _preview(visit, stage.name if stage else "") if name == "rerun" else {}),
    )


async def _read(visit: Visit, position: int | None) -> tuple[run_pb2.RunSummary, run_pb2.StageView | None]:
    """In one read, so that the run's version is that of the stage that the page shows."""
    if position is None:
        return await visit.view(run_views.get_summary, visit.run_id), None
    found = await visit.view(detail, Place(visit.run_id, position))
    return found.run, found.stage


async def _do(visit: Visit, name: str, form: QueryParams, stage: str) -> str:
    """Return the word for what happened."""
    action = _ACTIONS[name]
    request_type = getattr(wire, f"{action.method}Request")
    request = request_type(run_id=visit.run_id, request_id=form.get("request_id"), **action.fields(form))
    if hasattr(request, "stage"):
        request.stage = stage
    seen_version = filters.parse_version(form.get("seen_version", ""))
    if seen_version is not None and hasattr(request, "seen_version"):
        request.seen_version = seen_version

    response = await visit.call(action.method, request)
    return enum_name(response, "result").lower() if name == "signal" else name


async def _preview(visit: Visit, stage: str) -> dict[str, Any]:
    """What the rerun would do. If only force would allow it, then what that would do, and the objection."""
    objection: PerdureError | None = None
    for force in (False, True):
        try:
            request = wire.PreviewRerunRequest(run_id=visit.run_id, stage=stage, force=force)
            return {
                "preview": await visit.call("PreviewRerun", request),
                "objection": objection and str(objection),
            }
        except Conflict as error:
            objection = error
    return {"preview": None, "objection": str(objection)}

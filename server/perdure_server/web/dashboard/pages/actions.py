"""The pages that act on one run. A GET shows the action's form, and a POST performs the action.

If the action is refused, the form is shown again with the reason.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from starlette.datastructures import QueryParams
from starlette.responses import Response

from perdure._shared.errors import Conflict, InvalidRequest, NotFound, PerdureError, Unavailable
from perdure.v1 import run_pb2
from perdure.v1 import run_service_pb2 as wire
from perdure_server.views.replies import timestamp
from perdure_server.views.runs import run_views
from perdure_server.views.runs.stage_page import StageAddress, read_stage_page
from perdure_server.web.dashboard import filters
from perdure_server.web.dashboard.formats import enum_name
from perdure_server.web.dashboard.page_request import PageRequest, link, redirect
from perdure_server.web.http_statuses import http_status


class Action(NamedTuple):
    method: str
    # Builds the fields of the RPC's request that are specific to this action, from the posted form.
    fields: Callable[[QueryParams], dict[str, Any]] = lambda _form: {}
    needs_stage: bool = False


def _text(form: QueryParams, name: str) -> str:
    """Return a form's field, with the CRLF line endings that browsers send turned into LF."""
    return form.get(name, "").replace("\r\n", "\n").strip()


def _decision(comment_field: str, form: QueryParams) -> dict[str, Any]:
    began_at = filters.parse_time(form.get("began_at", ""), "began_at")
    return {"by": _text(form, "by"), comment_field: _text(form, "note"), "began_at": timestamp(began_at)}


_ACTIONS = {
    "approve": Action("ApproveStage", partial(_decision, "comment"), needs_stage=True),
    "reject": Action("RejectStage", partial(_decision, "reason"), needs_stage=True),
    "signal": Action(
        "SignalRun", lambda form: {"name": _text(form, "name"), "payload_json": _text(form, "payload")}
    ),
    "cancel": Action("CancelRun", lambda form: {"force": "force" in form}),
    "pause": Action("PauseRun"),
    "resume": Action("ResumeRun"),
    "rerun": Action("RerunStage", lambda form: {"force": "force" in form}),
    "skip": Action("SkipStage", needs_stage=True),
}


async def act(req: PageRequest) -> Response:
    name = req.http.path_params["action"]
    if name not in _ACTIONS:
        raise NotFound("there is no such page")
    req.require(_ACTIONS[name].method)

    position = req.number("stage")
    if position is None and _ACTIONS[name].needs_stage:
        raise InvalidRequest(f"{name} needs a stage")
    run, stage = await _read(req, position)

    refusal = None
    if req.form is not None:
        try:
            done = await _do(req, name, req.form, stage)
            decided = position if done.endswith("_again") else None
            return redirect(link(f"/runs/{req.run_id}", done=done, decided=decided))
        except (InvalidRequest, Conflict, Unavailable) as error:
            refusal = error
            run, stage = await _read(req, position)

    return await req.render(
        "action.html",
        http_status(refusal) if refusal else 200,
        action=name,
        run=run,
        stage=stage,
        typed=req.form or req.query,
        error=refusal and str(refusal),
        **(await _preview(req, stage.name if stage else "") if name == "rerun" else {}),
    )


async def _read(
    req: PageRequest, position: int | None
) -> tuple[run_pb2.RunSummary, run_pb2.StageView | None]:
    """Read the run and the stage in one transaction, so that the form's `seen_version` matches what it shows."""
    if position is None:
        return await req.view(run_views.get_summary, req.run_id), None
    found = await req.view(read_stage_page, StageAddress(req.run_id, position))
    return found.run, found.stage


async def _do(req: PageRequest, name: str, form: QueryParams, stage: run_pb2.StageView | None) -> str:
    """Call the action's RPC. Return the `done` parameter, which selects the notice on the run's page."""
    action = _ACTIONS[name]
    request_type = getattr(wire, f"{action.method}Request")
    request = request_type(run_id=req.run_id, request_id=form.get("request_id"), **action.fields(form))
    if stage and hasattr(request, "stage"):
        request.stage = stage.name
    # A wait's own name may begin or end with a space, and must then stay as it is.
    if name == "signal" and stage and stage.signal and request.name == stage.signal.strip():
        request.name = stage.signal
    seen_version = filters.parse_version(form.get("seen_version", ""))
    if seen_version is not None and hasattr(request, "seen_version"):
        request.seen_version = seen_version

    response = await req.call(action.method, request)
    if name in ("approve", "reject") and response.already_decided:
        return f"{name}_again"
    return enum_name(response, "result").lower() if name == "signal" else name


async def _preview(req: PageRequest, stage: str) -> dict[str, Any]:
    """Preview the rerun. If it is refused, return the objection together with a preview of a forced rerun."""
    objection: PerdureError | None = None
    for force in (False, True):
        try:
            request = wire.PreviewRerunRequest(run_id=req.run_id, stage=stage, force=force)
            return {
                "preview": await req.call("PreviewRerun", request),
                "objection": objection and str(objection),
            }
        except Conflict as error:
            objection = error
    return {"preview": None, "objection": str(objection)}

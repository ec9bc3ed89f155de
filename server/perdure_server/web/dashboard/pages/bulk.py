"""Cancels or reruns all the runs of a filtered list, or the selected ones.

The confirmation form lists each run that it counted, as ID@VERSION. So a run that comes to match the filter only
later is left alone, and so is a run that has ended, been cancelled or been rerun since the count.
"""

import asyncio
from collections.abc import Iterable
from functools import partial
from itertools import starmap
from operator import itemgetter
from typing import Any, NamedTuple

from starlette.responses import Response

from perdure._shared import validation
from perdure._shared.errors import NotFound, PerdureError, Unavailable
from perdure.v1 import run_pb2
from perdure.v1 import run_service_pb2 as wire
from perdure_server.core.runs.causes import REJECTION
from perdure_server.views.runs.listing import matching_versions
from perdure_server.web.dashboard import filters
from perdure_server.web.dashboard.page_request import PageRequest

_MOST_RUNS, _MOST_SELECTED = 10_000, 100
_SAMPLES = 5
# This many commands are sent to the commit loop at a time, so that other callers' work goes on in between.
_BATCH_RUNS = 100


class Action(NamedTuple):
    method: str
    request_type: Any
    applies_to: list[run_pb2.RunStatus]


_ACTIONS = {
    "rerun": Action("RerunStage", wire.RerunStageRequest, [run_pb2.RUN_STATUS_FAILED]),
    "cancel": Action(
        "CancelRun", wire.CancelRunRequest, [run_pb2.RUN_STATUS_RUNNING, run_pb2.RUN_STATUS_PAUSED]
    ),
}


async def act(req: PageRequest) -> Response:
    name = req.http.path_params["action"]
    if name not in _ACTIONS:
        raise NotFound("there is no such page")
    req.require(_ACTIONS[name].method)

    shown = {"action": name, "given": filters.given(req)}
    if req.form is None:
        return await req.render(
            "bulk.html", **shown, selected=_selected(req), **await _count(req, _ACTIONS[name])
        )

    ids = req.form.get("ids", "").split()
    validation.check_count(len(ids), _MOST_RUNS, "runs")
    counted = [
        (run_id, filters.parse_version(seen)) for run_id, _, seen in (each.partition("@") for each in ids)
    ]
    # Runs of one key are rerun in their first order. They are cancelled last first, so that no queued one begins.
    counted.sort(key=itemgetter(0), reverse=name == "cancel")
    errors = await _apply(req, _ACTIONS[name], counted, req.form.get("request_id", ""))
    unanswered = {run_id: str(error) for run_id, error in errors.items() if isinstance(error, Unavailable)}
    refused = {run_id: str(error) for run_id, error in errors.items() if run_id not in unanswered}
    return await req.render(
        "bulk_done.html", **shown, done=len(ids) - len(errors), refused=refused, unanswered=unanswered
    )


def offered(req: PageRequest, request: wire.ListRunsRequest) -> list[str]:
    """Return the actions that the caller may take, and that could apply to some run of this list."""
    return [
        name for name, action in _ACTIONS.items() if req.may(action.method) and _statuses(action, request)
    ]


def _statuses(action: Action, request: wire.ListRunsRequest) -> list[run_pb2.RunStatus]:
    statuses = [status for status in action.applies_to if status in request.statuses or not request.statuses]

    # Cancelled runs are rerun only if the filter names the status CANCELLED.
    if action.method == "RerunStage" and run_pb2.RUN_STATUS_CANCELLED in request.statuses:
        statuses.append(run_pb2.RUN_STATUS_CANCELLED)
    return statuses


async def _count(req: PageRequest, action: Action) -> dict[str, Any]:
    request = await filters.runs_request(req, ("selected", "id") if "selected" in req.query else ())
    if not (statuses := _statuses(action, request)):
        return {"ids": [], "has_more": False, "samples": []}

    request.statuses[:], request.page_size = statuses, _MOST_RUNS + 1
    if "selected" in req.query:
        return await _count_selected(req, request)

    # To rerun a rejected run is to ask for approval again, so that too is done only if the filter asks for it.
    with_rejected = action.method != "RerunStage" or request.failed_type == REJECTION
    versions = await req.view(partial(matching_versions, with_rejected=with_rejected), request)
    ids = [f"{run_id}@{version}" for run_id, version in versions.items()]
    samples = await _summaries(req, request, list(versions)[:_SAMPLES])
    return {"ids": ids[:_MOST_RUNS], "has_more": len(ids) > _MOST_RUNS, "samples": samples}


def _selected(req: PageRequest) -> list[str]:
    return list(dict.fromkeys(filter(None, req.query.getlist("id")))) if "selected" in req.query else []


async def _count_selected(req: PageRequest, request: wire.ListRunsRequest) -> dict[str, Any]:
    selected = _selected(req)
    validation.check_count(len(selected), _MOST_SELECTED, "selected runs")
    runs = await _summaries(req, request, selected)
    return {"ids": [f"{run.id}@{run.version}" for run in runs], "has_more": False, "samples": runs}


async def _summaries(
    req: PageRequest, request: wire.ListRunsRequest, run_ids: Iterable[str]
) -> list[run_pb2.RunSummary]:
    """Return those of the runs that match the request."""
    runs = []
    for run_id in run_ids:
        request.id_prefix, request.page_size = run_id, 1
        runs += [run for run in (await req.call("ListRuns", request)).runs if run.id == run_id]
    return runs


async def _apply(
    req: PageRequest, action: Action, counted: list[tuple[str, int | None]], request_id: str
) -> dict[str, PerdureError]:
    """Apply the action to each run. Return the errors, by run id."""
    errors = {}

    async def apply(run_id: str, version: int | None) -> None:
        try:
            request = action.request_type(
                run_id=run_id, seen_version=version, request_id=request_id and f"{request_id}-{run_id}"
            )
            await req.call(action.method, request)
        except PerdureError as error:
            errors[run_id] = error

    for start in range(0, len(counted), _BATCH_RUNS):
        await asyncio.gather(*starmap(apply, counted[start : start + _BATCH_RUNS]))
    return errors

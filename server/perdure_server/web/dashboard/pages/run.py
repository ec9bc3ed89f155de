"""A run's page."""

from starlette.responses import PlainTextResponse, Response

from perdure._shared.enums import StageStatus
from perdure._shared.errors import InvalidRequest, NotFound
from perdure.v1.log_service_pb2 import ListLogsRequest
from perdure_server.views.runs import run_page, run_views, signals
from perdure_server.web.dashboard.drawing.graph import Graph
from perdure_server.web.dashboard.drawing.waterfall import Scale
from perdure_server.web.dashboard.page_request import Visit

_LINES_SHOWN = 20


async def run(visit: Visit) -> Response:
    status = visit.query.get("status")
    if status and status not in StageStatus.__members__:
        raise InvalidRequest(f"status must be one of {', '.join(StageStatus)}, not {status!r}")

    offset = (max(visit.number("page") or 1, 1) - 1) * run_page.ROWS_PER_PAGE
    choice = run_page.Choice(
        visit.run_id,
        offset,
        StageStatus(status) if status else None,
        visit.query.get("find", "").strip(),
        visit.number("beside"),
    )
    found = await visit.view(run_page.survey, choice)
    lines = ListLogsRequest(run_id=visit.run_id, newest_first=True, page_size=_LINES_SHOWN)

    return await visit.page(
        "run.html",
        run=found.head.run,
        survey=found,
        choice=choice,
        rows_per_page=run_page.ROWS_PER_PAGE,
        stages_per_part=run_page.STAGES_PER_PART,
        Graph=Graph,
        Scale=Scale,
        logs=await visit.call("ListLogs", lines),
    )


async def context_value(visit: Visit) -> Response:
    values, key = (await visit.view(run_views.get_head, visit.run_id)).values_json, visit.query.get("key", "")
    if key not in values:
        raise NotFound(f"the run's context has no key {key!r}")
    return PlainTextResponse(values[key])


async def signal_payload(visit: Visit) -> Response:
    return PlainTextResponse(await visit.view(signals.payload, (visit.run_id, visit.number("number") or 0)))

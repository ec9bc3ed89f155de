"""A run's page."""

from starlette.responses import Response

from perdure._shared.enums import StageStatus
from perdure._shared.errors import InvalidRequest, NotFound
from perdure.v1.log_service_pb2 import ListLogsRequest
from perdure_server.views.runs import run_page, run_views, signals
from perdure_server.web.dashboard.drawing.graph import Graph
from perdure_server.web.dashboard.drawing.waterfall import Scale
from perdure_server.web.dashboard.page_request import PageRequest
from perdure_server.web.dashboard.pages.blobs import payload_or_its_blobs

_LINES_SHOWN = 20


async def run(req: PageRequest) -> Response:
    status = req.query.get("status")
    if status and status not in StageStatus.__members__:
        raise InvalidRequest(f"status must be one of {', '.join(StageStatus)}, not {status!r}")

    offset = (max(req.number("page") or 1, 1) - 1) * run_page.ROWS_PER_PAGE
    stage_filter = run_page.StageFilter(
        req.run_id,
        offset,
        StageStatus(status) if status else None,
        req.query.get("find", "").strip(),
        req.number("beside"),
        req.query.get("stream", ""),
    )
    found = await req.view(run_page.read_run_page, stage_filter)
    lines = ListLogsRequest(run_id=req.run_id, newest_first=True, page_size=_LINES_SHOWN)

    return await req.render(
        "run.html",
        run=found.overview.run,
        run_page=found,
        tail=found.tail,
        stage_filter=stage_filter,
        rows_per_page=run_page.ROWS_PER_PAGE,
        stages_per_window=run_page.STAGES_PER_WINDOW,
        Graph=Graph,
        Scale=Scale,
        logs=await req.call("ListLogs", lines),
    )


async def context_value(req: PageRequest) -> Response:
    values, key = (await req.view(run_views.get_overview, req.run_id)).values_json, req.query.get("key", "")
    if key not in values:
        raise NotFound(f"the run's context has no key {key!r}")
    return await payload_or_its_blobs(req, values[key])


async def signal_payload(req: PageRequest) -> Response:
    text = await req.view(signals.payload, (req.run_id, req.number("number") or 0))
    return await payload_or_its_blobs(req, text)

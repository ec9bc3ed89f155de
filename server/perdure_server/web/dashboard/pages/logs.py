"""The page of log lines, either the application's own or those of one run."""

from starlette.responses import Response

from perdure._shared.errors import NotFound
from perdure._shared.log_levels import wire_level
from perdure.v1.log_service_pb2 import ListLogsRequest, ListLogsResponse
from perdure_server.web.dashboard import filters
from perdure_server.web.dashboard.page_request import PageRequest

_PAGE = 100


async def logs(req: PageRequest) -> Response:
    request = ListLogsRequest(
        run_id=req.query.get("run"),
        stage=req.query.get("stage"),
        level=wire_level(req.query.get("level") or "DEBUG"),
        newest_first=True,
        page_size=_PAGE,
        page_token=req.query.get("after"),
    )
    try:
        request.labels.update(filters.labels(req))
        found, mistake = await _lines(req, request), None
    except filters.Mistake as error:
        found, mistake = ListLogsResponse(), error
    return await req.render("logs.html", 400 if mistake else 200, asked=request, logs=found, mistake=mistake)


async def _lines(req: PageRequest, request: ListLogsRequest) -> ListLogsResponse:
    """A stage's name may begin or end with a space, so it is trimmed only if the run has no stage of that name."""
    try:
        found: ListLogsResponse = await req.call("ListLogs", request)
    except NotFound as error:
        if not request.stage:
            raise
        if request.stage == request.stage.strip():
            raise filters.Mistake("stage", str(error)) from None
        request.stage = request.stage.strip()
        return await _lines(req, request)
    return found

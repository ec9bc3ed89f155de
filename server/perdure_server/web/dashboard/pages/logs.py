"""The page of log lines, either the application's own or those of one run."""

from starlette.responses import Response

from perdure._shared.log_levels import wire_level
from perdure.v1.log_service_pb2 import ListLogsRequest
from perdure_server.web.dashboard import filters
from perdure_server.web.dashboard.page_request import PageRequest

_PAGE = 100


async def logs(req: PageRequest) -> Response:
    request = ListLogsRequest(
        run_id=req.query.get("run"),
        stage=req.query.get("stage"),
        labels=filters.labels(req),
        level=wire_level(req.query.get("level") or "DEBUG"),
        newest_first=True,
        page_size=_PAGE,
        page_token=req.query.get("after"),
    )
    return await req.render("logs.html", asked=request, logs=await req.call("ListLogs", request))

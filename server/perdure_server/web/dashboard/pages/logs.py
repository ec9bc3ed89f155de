"""The application's own log lines, or a run's."""

from starlette.responses import Response

from perdure._shared.log_levels import wire_level
from perdure.v1.log_service_pb2 import ListLogsRequest
from perdure_server.web.dashboard import filters
from perdure_server.web.dashboard.page_request import Visit

_PAGE = 100


async def logs(visit: Visit) -> Response:
    request = ListLogsRequest(
        run_id=visit.query.get("run"),
        stage=visit.query.get("stage"),
        labels=filters.labels(visit),
        level=wire_level(visit.query.get("level") or "DEBUG"),
        newest_first=True,
        page_size=_PAGE,
        page_token=visit.query.get("after"),
    )
    return await visit.page("logs.html", asked=request, logs=await visit.call("ListLogs", request))

"""The front page, which lists runs, and the page of the stages that are stalled or wait for approval."""

from starlette.responses import Response

from perdure._shared import validation
from perdure._shared.enums import StageStatus
from perdure._shared.errors import InvalidRequest
from perdure.v1 import run_service_pb2 as wire
from perdure_server.views.fleet.activity import TimeBuckets, activity
from perdure_server.views.fleet.attention import WaitingStagesQuery, attention, waiting_stages
from perdure_server.views.waiting import urgency
from perdure_server.web.dashboard import filters
from perdure_server.web.dashboard.drawing.chart import Chart
from perdure_server.web.dashboard.page_request import PageRequest
from perdure_server.web.dashboard.pages import bulk

_PAGE = 25
# The most ListRuns calls to make for one page. A search that no index answers can return short or empty pages.
# After this many calls, the user gets a link that continues the search.
_MOST_READS = 20
_CHARTS = {
    "15m": TimeBuckets(30, 30),
    "1h": TimeBuckets(30, 120),
    "24h": TimeBuckets(24, 3600),
    "7d": TimeBuckets(28, 6 * 3600),
}


async def front(req: PageRequest) -> Response:
    try:
        request = await filters.runs_request(req, ("after", "chart"))
        listed, mistake = await _page_of_runs(req, request), None
    except filters.Mistake as error:
        request, listed, mistake = wire.ListRunsRequest(), wire.ListRunsResponse(), error
    given = filters.given(req)

    period = req.query.get("chart", "1h")
    if period not in _CHARTS:
        raise InvalidRequest(f"chart must be one of {', '.join(_CHARTS)}, not {period!r}")

    has_overview = not given and not mistake and "after" not in req.query
    return await req.render(
        "front.html",
        400 if mistake else 200,
        mistake=mistake,
        listed=listed,
        given=given,
        bulk_actions=bulk.offered(req, request),
        filters=filters,
        charts=_CHARTS,
        period=period,
        conditions=urgency.NEEDS_ATTENTION,
        chart=Chart(await req.view(activity, _CHARTS[period])) if has_overview else None,
        attention=await req.view(attention, None) if has_overview else None,
    )


async def waiting(req: PageRequest) -> Response:
    status = StageStatus.STALLED if "stalled" in req.query else StageStatus.WAITING_FOR_APPROVAL
    after = (req.query.get("after", ""), req.number("position") or 0)
    validation.check_text(after[0], "after")

    found = await req.view(waiting_stages, WaitingStagesQuery(status, _PAGE + 1, after))
    return await req.render(
        "waiting.html", status=status, waiting_stages=found[:_PAGE], has_more=len(found) > _PAGE
    )


async def _page_of_runs(req: PageRequest, request: wire.ListRunsRequest) -> wire.ListRunsResponse:
    listed = wire.ListRunsResponse(next_page_token=req.query.get("after"))

    for _ in range(_MOST_READS):
        request.page_size, request.page_token = _PAGE - len(listed.runs), listed.next_page_token
        page = await req.call("ListRuns", request)
        listed.runs.extend(page.runs)
        listed.next_page_token = page.next_page_token
        if len(listed.runs) == _PAGE or not listed.next_page_token:
            break
    return listed

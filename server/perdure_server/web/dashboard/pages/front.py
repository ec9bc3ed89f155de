"""The list of runs, with the activity and what needs a person above it."""

from starlette.responses import Response

from perdure._shared import validation
from perdure._shared.enums import StageStatus
from perdure._shared.errors import InvalidRequest
from perdure.v1 import run_service_pb2 as wire
from perdure_server.views.fleet.activity import Slots, activity
from perdure_server.views.fleet.attention import WaitersPage, attention, waiters
from perdure_server.web.dashboard import filters
from perdure_server.web.dashboard.drawing.chart import Chart
from perdure_server.web.dashboard.page_request import Visit

_PAGE = 25
# A search that no index answers can give empty pages. This many are gone through before the visitor is asked.
_MOST_READS = 20
_CHARTS = {"15m": Slots(30, 30), "1h": Slots(30, 120), "24h": Slots(24, 3600), "7d": Slots(28, 6 * 3600)}


async def front(visit: Visit) -> Response:
    listed = await _page_of_runs(visit)
    given = filters.given(visit)

    period = visit.query.get("chart", "1h")
    if period not in _CHARTS:
        raise InvalidRequest(f"chart must be one of {', '.join(_CHARTS)}, not {period!r}")

    has_overview = not given and "after" not in visit.query
    return await visit.page(
        "front.html",
        listed=listed,
        given=given,
        filters=filters,
        charts=_CHARTS,
        period=period,
        chart=Chart(await visit.view(activity, _CHARTS[period])) if has_overview else None,
        attention=await visit.view(attention, None) if has_overview else None,
    )


async def waiting(visit: Visit) -> Response:
    status = StageStatus.STALLED if "stalled" in visit.query else StageStatus.WAITING_FOR_APPROVAL
    after = (visit.query.get("after", ""), visit.number("position") or 0)
    validation.check_text(after[0], "after")

    found = await visit.view(waiters, WaitersPage(status, _PAGE + 1, after))
    return await visit.page("waiting.html", status=status, waiters=found[:_PAGE], has_more=len(found) > _PAGE)


async def _page_of_runs(visit: Visit) -> wire.ListRunsResponse:
    request = await filters.runs_request(visit)
    listed = wire.ListRunsResponse(next_page_token=visit.query.get("after"))

    for _ in range(_MOST_READS):
        request.page_size, request.page_token = _PAGE - len(listed.runs), listed.next_page_token
        page = await visit.call("ListRuns", request)
        listed.runs.extend(page.runs)
        listed.next_page_token = page.next_page_token
        if len(listed.runs) == _PAGE or not listed.next_page_token:
            break
    return listed

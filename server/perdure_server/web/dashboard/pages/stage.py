"""A stage's page, and its payloads in full."""

from starlette.responses import PlainTextResponse, Response

from perdure._shared.errors import NotFound
from perdure.v1 import run_pb2
from perdure.v1 import run_service_pb2 as wire
from perdure.v1.log_service_pb2 import ListLogsRequest
from perdure_server.views.runs.stage_page import Place, detail
from perdure_server.web.dashboard.drawing.waterfall import Scale
from perdure_server.web.dashboard.page_request import Visit

_LINES_SHOWN = 100
_PARTS = {
    "input": run_pb2.STAGE_PART_INPUT,
    "output": run_pb2.STAGE_PART_OUTPUT,
    "progress": run_pb2.STAGE_PART_PROGRESS,
}


async def stage(visit: Visit) -> Response:
    found = await visit.view(detail, Place(visit.run_id, visit.number("position") or 0))
    lines = ListLogsRequest(
        run_id=visit.run_id, stage=found.stage.name, newest_first=True, page_size=_LINES_SHOWN
    )

    every_attempt = None
    if "attempts" in visit.query:
        every_attempt = await _read(visit, run_pb2.STAGE_PART_ATTEMPTS, visit.query["attempts"])

    return await visit.page(
        "stage.html",
        run=found.run,
        stage=found.stage,
        detail=found,
        every_attempt=every_attempt,
        payloads={name: (await _read(visit, part)).text for name, part in _PARTS.items()},
        Scale=Scale,
        logs=await visit.call("ListLogs", lines),
    )


async def payload(visit: Visit) -> Response:
    part = _PARTS.get(visit.request.path_params["part"])
    if part is None:
        raise NotFound("a stage has an input, an output and progress")

    pages = [await _read(visit, part)]
    while pages[-1].next_page_token:
        pages.append(await _read(visit, part, pages[-1].next_page_token))
    return PlainTextResponse("".join(page.text for page in pages))


async def _read(visit: Visit, part: run_pb2.StagePart, page_token: str = "") -> wire.ReadStageResponse:
    request = wire.ReadStageRequest(
        run_id=visit.run_id, position=visit.number("position"), part=part, page_token=page_token
    )
    response: wire.ReadStageResponse = await visit.call("ReadStage", request)
    return response

"""A stage's page, and its payloads in full."""

from starlette.responses import Response

from perdure._shared.errors import NotFound
from perdure.v1 import run_pb2
from perdure.v1 import run_service_pb2 as wire
from perdure.v1.log_service_pb2 import ListLogsRequest
from perdure_server.views.runs import related_runs
from perdure_server.views.runs.stage_page import StageAddress, read_stage_page
from perdure_server.web.dashboard.drawing.waterfall import Scale
from perdure_server.web.dashboard.page_request import PageRequest
from perdure_server.web.dashboard.pages.blobs import payload_or_its_blobs

_LINES_SHOWN = 100
_PARTS = {
    "input": run_pb2.STAGE_PART_INPUT,
    "output": run_pb2.STAGE_PART_OUTPUT,
    "progress": run_pb2.STAGE_PART_PROGRESS,
}


async def stage(req: PageRequest) -> Response:
    address = StageAddress(req.run_id, req.number("position") or 0)
    found = await req.view(read_stage_page, address)
    lines = ListLogsRequest(
        run_id=req.run_id, stage=found.stage.name, newest_first=True, page_size=_LINES_SHOWN
    )

    every_attempt = None
    if "attempts" in req.query:
        every_attempt = await _read(req, run_pb2.STAGE_PART_ATTEMPTS, req.query["attempts"])

    return await req.render(
        "stage.html",
        run=found.run,
        stage=found.stage,
        stage_page=found,
        relations=await req.view(related_runs.of_stage, address),
        every_attempt=every_attempt,
        payloads={name: await _read(req, part) for name, part in _PARTS.items()},
        Scale=Scale,
        logs=await req.call("ListLogs", lines),
    )


async def payload(req: PageRequest) -> Response:
    part = _PARTS.get(req.http.path_params["part"])
    if part is None:
        raise NotFound("a stage has an input, an output and progress")

    pages = [await _read(req, part)]
    while pages[-1].next_page_token:
        pages.append(await _read(req, part, pages[-1].next_page_token))
    return await payload_or_its_blobs(req, "".join(page.text for page in pages))


async def _read(req: PageRequest, part: run_pb2.StagePart, page_token: str = "") -> wire.ReadStageResponse:
    request = wire.ReadStageRequest(
        run_id=req.run_id, position=req.number("position"), part=part, page_token=page_token
    )
    response: wire.ReadStageResponse = await req.call("ReadStage", request)
    return response

"""What a rerun would do. It is the one view that needs every stage of a run at once."""

import sys
from concurrent.futures import ThreadPoolExecutor

from perdure._shared.enums import StageStatus
from perdure.v1 import run_pb2
from perdure.v1 import run_service_pb2 as wire
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.rerun import reruns
from perdure_server.views import stage_rows
from perdure_server.views.reader import ViewReader

_NAMES_PREVIEWED = 500
_LARGE_RUN_STAGES = 1_000
# Large runs take turns on this thread. With a lock instead, the allocator would keep a run's memory for each reader.
_large_runs = ThreadPoolExecutor(1, thread_name_prefix="perdure-preview")


def preview_rerun(reader: ViewReader, request: wire.PreviewRerunRequest) -> wire.PreviewRerunResponse:
    if reader.run(request.run_id).stage_count > _LARGE_RUN_STAGES:
        return _large_runs.submit(_preview, reader, request).result()
    return _preview(reader, request)


def _preview(reader: ViewReader, request: wire.PreviewRerunRequest) -> wire.PreviewRerunResponse:
    run = reader.run(request.run_id)
    run.index([_slimmed(stage) for stage in stage_rows.each(reader, run)])
    try:
        return _response(run, reruns.preview_rerun(run, request.stage, force=request.force))
    finally:
        # The traceback of a refusal refers to the run, and outlasts this turn.
        run.stages.clear()
        run.by_name.clear()


def _slimmed(stage: Stage) -> Stage:
    """Of all a stage's texts, a rerun goes by nothing but the code of a workflow's error."""
    error = stage.error if stage.is_workflow else None
    stage_rows.without_large_fields(stage)
    stage.handler = sys.intern(stage.handler)
    if error is not None:
        stage.error = run_pb2.Error(code=run_pb2.Error.FromString(error).code).SerializeToString()
    return stage


def _response(run: Run, effect: reruns.Effect) -> wire.PreviewRerunResponse:
    reset, removed, resumed = ([stage.name for stage in group[:_NAMES_PREVIEWED]] for group in effect)
    completed = [
        each.name for each in (*effect.reset, *effect.removed) if each.status is StageStatus.COMPLETED
    ]
    return wire.PreviewRerunResponse(
        version=run.version,
        completed=completed[:_NAMES_PREVIEWED],
        completed_count=len(completed),
        reset=reset,
        reset_count=len(effect.reset),
        removed=removed,
        removed_count=len(effect.removed),
        resumed=resumed,
        resumed_count=len(effect.resumed),
    )

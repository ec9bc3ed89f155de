"""Serves PreviewRerun: what a rerun would reset, remove and resume.

This is the only view that keeps all the stages of a run in memory at once.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

from perdure._shared.enums import StageStatus
from perdure.v1 import run_pb2
from perdure.v1 import run_service_pb2 as wire
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.rerun import reruns
from perdure_server.views import entities, stage_rows
from perdure_server.views.reader import ViewReader

_NAMES_PREVIEWED = 500
_LARGE_RUN_STAGES = 1_000
# Large runs are previewed one at a time, all on this thread. A lock would not be enough: the allocator keeps freed
# memory for each thread, so every reader thread would end up keeping as much memory as a large run takes.
_large_runs = ThreadPoolExecutor(1, thread_name_prefix="perdure-preview")


def preview_rerun(reader: ViewReader, request: wire.PreviewRerunRequest) -> wire.PreviewRerunResponse:
    if reader.run(request.run_id).stage_count > _LARGE_RUN_STAGES:
        return _large_runs.submit(_preview, reader, request).result()
    return _preview(reader, request)


def _preview(reader: ViewReader, request: wire.PreviewRerunRequest) -> wire.PreviewRerunResponse:
    run = reader.run(request.run_id)
    if run.entity_call is not None and run.status.is_terminal:
        entities.check_rerun(reader, run, run.entity_call)
    run.index([_slimmed(stage) for stage in stage_rows.each(reader, run)])
    try:
        return _response(run, reruns.preview_rerun(run, request.stage, force=request.force))
    finally:
        # If the rerun is refused, the exception's traceback keeps the run alive. Free the stages before the
        # next preview begins.
        run.stages.clear()
        run.by_name.clear()


def _slimmed(stage: Stage) -> Stage:
    """Drop the stage's large fields. Keep the code of a workflow's error, which the rules of a rerun read."""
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

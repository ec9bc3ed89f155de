"""Reads what the dashboard's page for one stage shows: the stage, its run, and the stages that it depends on."""

from typing import NamedTuple

from perdure.v1 import run_pb2
from perdure.v1.outline_service_pb2 import SuggestedAction
from perdure_server.masking.masker import Masker
from perdure_server.views import stage_rows
from perdure_server.views.reader import ViewReader
from perdure_server.views.runs import run_views, stage_views
from perdure_server.views.waiting import actions

_MOST_PREREQUISITES = 20


class StageAddress(NamedTuple):
    run_id: str
    position: int


class StagePage(NamedTuple):
    run: run_pb2.RunSummary
    stage: run_pb2.StageView
    parent: int | None
    # False for a built-in wait, which has no attempts and no logs.
    runs_handler: bool
    # A stage inside a workflow can't be skipped, since the workflow's code needs its result.
    is_in_workflow: bool
    # The first few of the stages that this stage directly depends on.
    prerequisites: list[run_pb2.StageView]
    prerequisite_count: int
    actions: list[SuggestedAction]


def read_stage_page(reader: ViewReader, address: StageAddress) -> StagePage:
    run = reader.run(address.run_id)
    stage, masker = (
        stage_rows.at_position(reader, run, address.position),
        Masker.of_run(reader.connection, run.id),
    )

    [view] = stage_views.without_payloads(reader, run, [stage.position], masker, attempt_errors=True)
    prerequisites = stage_views.without_payloads(reader, run, stage.waits_for[:_MOST_PREREQUISITES], masker)
    return StagePage(
        run_views.summary(reader, run, masker),
        view,
        stage.parent,
        stage.kind.runs_handler,
        stage.in_workflow,
        prerequisites,
        len(stage.waits_for),
        list(actions.for_stage(reader, run, stage, stage.status)),
    )

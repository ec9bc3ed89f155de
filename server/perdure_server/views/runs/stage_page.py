"""One stage, with its run and the stages around it."""

from typing import NamedTuple

from perdure.v1 import run_pb2
from perdure_server.views import stage_rows
from perdure_server.views.masking.masker import Masker
from perdure_server.views.reader import Look
from perdure_server.views.runs import run_views, stage_views

_MOST_NEIGHBOURS = 20


class Place(NamedTuple):
    run_id: str
    position: int


class Detail(NamedTuple):
    run: run_pb2.RunSummary
    stage: run_pb2.StageView
    parent: int | None
    # A workflow's code needs its result, so it can't be skipped.
    is_in_workflow: bool
    # The first of those that it waits for directly.
    prerequisites: list[run_pb2.StageView]
    prerequisite_count: int


def detail(look: Look, place: Place) -> Detail:
    run = look.run(place.run_id)
    stage, masker = stage_rows.at_position(look, run, place.position), Masker.of_run(look.connection, run.id)

    [view] = stage_views.briefly(look, run, [stage.position], masker, attempt_errors=True)
    prerequisites = stage_views.briefly(look, run, stage.waits_for[:_MOST_NEIGHBOURS], masker)
    return Detail(
        run_views.summary(look, run, masker),
        view,
        stage.parent,
        stage.in_workflow,
        prerequisites,
        len(stage.waits_for),
    )

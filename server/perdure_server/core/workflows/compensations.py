"""Keeps a workflow's compensations from overtaking the steps that it has cancelled, and that have yet to stop.

`gather` raises when its first step has stopped, so the await alone would not keep that order. A compensation
therefore has an edge to each of those steps. When they are many, only the first compensation has those edges,
and the others wait for that one to begin. So the edges grow with the sum of the two counts, not their product.
"""

from collections.abc import Sequence

from perdure.v1.worker_service_pb2 import TurnResult
from perdure_server.core.graph.planning import Planned
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.model.workflow import Workflow

_FEW_EDGES = 10


def add_dependencies(run: Run, workflow: Workflow, turn: TurnResult, planned: Sequence[Planned]) -> None:
    if not workflow.unstopped and workflow.held_compensation is None:
        return

    workflow.unstopped = [each for each in workflow.unstopped if _is_unstopped(run.stages.get(each))]
    held = run.stages.get(workflow.held_compensation or -1)
    if held is None or held.settled or held.began_at is not None:
        workflow.held_compensation = None

    for new, planned_step in zip(turn.steps, planned, strict=True):
        if new.may_compensate and planned_step.kind.runs_handler:
            _add_edges(workflow, planned_step)


def may_follow(stage: Stage, earlier: Stage) -> bool:
    """Whether the stage waits only for the earlier one to begin, and that has."""
    return (
        stage.step is not None and stage.step.begins_with == earlier.position and earlier.began_at is not None
    )


def rebuild_unstopped(run: Run, stage: Stage, workflow: Workflow) -> None:
    """A rerun may have removed the compensation that stood for the unstopped steps."""
    if workflow.held_compensation is not None:
        workflow.held_compensation = None
        workflow.unstopped = [
            child.position
            for child, step in run.steps_of(stage)
            if child.kind.runs_handler and (step.given_up_at or step.number in workflow.spared)
        ]


def _add_edges(workflow: Workflow, planned_step: Planned) -> None:
    assert planned_step.step is not None
    edges = list(workflow.unstopped)
    if workflow.held_compensation is not None:
        planned_step.step.begins_with = workflow.held_compensation
        edges.append(workflow.held_compensation)
    if edges:
        planned_step.waits_for, planned_step.run_if_failed = edges, True
    if len(workflow.unstopped) > _FEW_EDGES:
        workflow.unstopped, workflow.held_compensation = [], planned_step.position


def _is_unstopped(child: Stage | None) -> bool:
    return bool(
        child and child.step and (child.step.given_up_at or child.step.is_shielded) and not child.settled
    )

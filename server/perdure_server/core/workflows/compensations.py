"""Keeps a workflow's compensations from starting while steps that it has cancelled are still running.

The code's own awaits do not ensure this, since `gather` raises as soon as the first of its steps has stopped. So
each compensation gets a dependency on each cancelled step that has yet to stop. If there are many such steps, only
the first compensation gets those dependencies, and later compensations wait for that first one to begin. The number
of edges then grows with the sum of the two counts, and not with their product.
"""

from collections.abc import Sequence

from perdure.v1.worker_service_pb2 import TurnResult
from perdure_server.core.graph.planning import Planned
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.model.workflow import Workflow

_FEW_EDGES = 10


def add_dependencies(run: Run, workflow: Workflow, turn: TurnResult, planned: Sequence[Planned]) -> None:
    """Make each new step that may be a compensation wait for the cancelled or shielded steps that are still open."""
    if not workflow.unstopped and workflow.held_compensation is None:
        return

    workflow.unstopped = [each for each in workflow.unstopped if _is_unstopped(run.stages.get(each))]
    held = run.stages.get(workflow.held_compensation or -1)
    if held is None or held.settled or held.began_at is not None:
        workflow.held_compensation = None

    for new, planned_step in zip(turn.steps, planned, strict=True):
        if new.may_compensate and planned_step.kind.runs_handler:
            _add_edges(workflow, planned_step)


def would_wait(run: Run, workflow: Workflow) -> bool:
    """Return whether a compensation that the code asked for now might have to wait."""
    return workflow.held_compensation is not None or any(
        _is_unstopped(run.stages.get(each)) for each in workflow.unstopped
    )


def may_follow(stage: Stage, earlier: Stage) -> bool:
    """Return whether `stage` needs `earlier` only to have begun, and `earlier` has begun."""
    return (
        stage.step is not None and stage.step.begins_with == earlier.position and earlier.began_at is not None
    )


def rebuild_unstopped(run: Run, stage: Stage, workflow: Workflow) -> None:
    """Rebuild `workflow.unstopped` after a rewind, which may have removed the compensation that took the list over."""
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

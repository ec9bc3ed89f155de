"""Chooses the route of a READY stage, and changes it when the workers that it leads to turn out not to fit.

Version 1 and a step's origin are left out of a stage's first route, since in most fleets every worker fits them. They
are added if a worker that does not fit is about to get the stage.
"""

from collections.abc import Iterable

from perdure_server.core.model.route import Abilities, Route, parse, tag_of
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.model.workflow import Workflow

_MOST_MISFITS = 8


def first_route(stage: Stage) -> str:
    workflow = stage.workflow
    if not stage.queue and (workflow is None or (workflow.version == 1 and not workflow.misfits)):
        return stage.handler
    version = required_version(stage)
    misfits = tuple(sorted(workflow.misfits)) if workflow else ()
    return Route(stage.handler, stage.queue, version if version > 1 else 0, misfits=misfits).text


def required_version(stage: Stage) -> int:
    """Return the version of the workflow that must take the stage's next turn, or 0 if none of its code has counted."""
    workflow = stage.workflow
    if workflow is None or not (workflow.consumed or workflow.lost_turn or stage.children):
        return 0
    return workflow.version


def narrower_route(run: Run, stage: Stage, origin: str, worker: Abilities) -> Route | None:
    """If a worker that serves the stage's route does not fit the stage, return a route that leaves it out."""
    if (version := required_version(stage)) and not worker.has_version(stage.handler, version):
        return parse(stage.route)._replace(version=version)
    if origin and origin != worker.origins[stage.handler] and (caller := run.parent_of(stage)) is not None:
        route = parse(stage.route)._replace(origin=origin, caller=tag_of(caller.handler))
        return None if worker.serves(route) else route
    return None


def has_moved(route: Route, workers: Iterable[Abilities]) -> bool:
    """Return whether a step's handler has moved to another service: its workflow's workers are up, and lack it."""
    workers = list(workers)
    is_caller_up = any(route.caller in each.workflow_tags for each in workers)
    return is_caller_up and not any(each.serves(Route(route.handler, "", 0, *route[3:5])) for each in workers)


def note_turn(workflow: Workflow, code_id: str) -> None:
    if code_id != workflow.code_id:
        workflow.code_id, workflow.code_since = code_id, workflow.consumed


def note_misfit(workflow: Workflow, worker_id: str) -> None:
    """Leave the code on which the workflow has just stalled out of its routes.

    If the same code id has run the workflow before, it does not tell the workers apart, so only this one is left out.
    """
    is_new_code = workflow.code_id and workflow.code_since == workflow.consumed
    tag = workflow.code_id if is_new_code else tag_of(worker_id)
    if tag not in workflow.misfits and len(workflow.misfits) < _MOST_MISFITS:
        workflow.misfits = [*workflow.misfits, tag]

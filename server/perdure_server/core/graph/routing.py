"""Chooses the route of a READY stage, and changes it when the workers that it leads to turn out not to fit.

Version 1 and a step's origin are left out of a stage's first route, since in most fleets every worker fits them. They
are added if a worker that does not fit is about to get the stage.
"""

from collections.abc import Callable, Sequence

from perdure_server.core.model.route import Abilities, Route, tag_of
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.model.workflow import Workflow

_MOST_MISFITS = 24
_NAME_DIGEST_LENGTH = 8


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


def narrower_route(
    run: Run,
    stage: Stage,
    route: Route,
    origin: str,
    worker: Abilities,
    workers: Callable[[], Sequence[Abilities]],
) -> Route | None:
    """If a worker that serves `route` does not fit the stage, return a route that leaves it out."""
    if (version := required_version(stage)) and not worker.has_version(stage.handler, version):
        return route._replace(version=version)
    if origin and origin != worker.origins[stage.handler] and (caller := run.parent_of(stage)) is not None:
        route = route._replace(origin=origin, caller=tag_of(caller.handler))
        return None if worker.serves(route) or may_stand_in(worker, route, workers()) else route
    return None


def may_stand_in(worker: Abilities, route: Route, workers: Sequence[Abilities]) -> bool:
    """Return whether a worker may take a step for which a deploy has left no worker with the step's origin.

    The workflow's service must be up. Then either the handler has moved out of that service, or the worker has another
    release of the same function, and no workflow that would show it to be another service.
    """
    callers = [each for each in workers if route.caller in each.workflow_tags]
    if not callers or any(each.serves(route) for each in workers):
        return False
    has_moved = not any(route.handler in each.origins for each in callers)
    has_same_name = worker.origins[route.handler].startswith(route.origin[:_NAME_DIGEST_LENGTH])
    return has_moved or (has_same_name and not worker.versions)


def note_turn(workflow: Workflow, code_id: str, worker_tag: str) -> None:
    workflow.worker_tag = worker_tag
    if code_id != workflow.code_id:
        workflow.code_id, workflow.code_since = code_id, workflow.consumed


def note_misfit(workflow: Workflow) -> None:
    """Leave the code on which the workflow has just stalled out of its routes.

    If the workflow began on that code id or has got further on it, the id does not tell the workers apart, so only this
    worker is left out.
    """
    is_new_code = workflow.code_id and 0 < workflow.code_since == workflow.consumed
    tag = workflow.code_id if is_new_code else workflow.worker_tag
    if tag not in workflow.misfits and len(workflow.misfits) < _MOST_MISFITS:
        workflow.misfits = [*workflow.misfits, tag]


def may_try_other_code(workflow: Workflow) -> bool:
    """Return whether the workflow's routes leave out the worker of its last turn."""
    return workflow.code_id in workflow.misfits or workflow.worker_tag in workflow.misfits

"""Cancels stages and all under them. A workflow that has started is asked, so that it can compensate."""

from collections.abc import Iterable

from perdure._enums import StageStatus
from perdure.v1.workflow_pb2 import STEP_KIND_SLEEP
from perdure_server.core import stages
from perdure_server.core.model import NO_ENTRY, Run, Stage
from perdure_server.core.moment import Moment


def cancel(run: Run, roots: Iterable[Stage], moment: Moment, *, force: bool = False) -> list[Stage]:
    """Return the stages that changed. The caller then advances the graph."""
    changed = []
    unvisited = [stage for stage in roots if not stage.settled]

    while unvisited:
        stage = unvisited.pop()
        below = [child for child in run.at(stage.children) if not child.settled]

        if stage.status.is_terminal:
            unvisited += below
        elif stage.workflow is None or force:
            stages.end(run, stage, StageStatus.CANCELLED, moment)
            changed.append(stage)
            unvisited += below
        elif stage.workflow.cancel_entry is None:
            # Asked once: from now on its steps are its compensation. Its timers are its own to give up.
            stage.workflow.cancel_entry = NO_ENTRY
            moment.touch(run, stage)
            changed.append(stage)
            unvisited += [child for child in below if child.step and child.step.kind != STEP_KIND_SLEEP]
    return changed[::-1]

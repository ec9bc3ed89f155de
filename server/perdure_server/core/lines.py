"""Fairness. A run's ready stages stand in line, and only the first of each line is in the workers' queue.

When that one leaves, the next joins the queue at the back. So runs take turns, whatever their size.
"""

from perdure._enums import StageStatus
from perdure_server.core.model import Line, Run, Stage
from perdure_server.core.moment import Moment


def join(run: Run, stage: Stage, moment: Moment) -> None:
    """The stage has become READY in a run that is not paused."""
    # One that lost its lease has had its turn, and must not lose the spacing of its backoff.
    if stage.lease is not None:
        stage.queued_at = moment.now
    elif first(run, stage) is None:
        stage.queued_at = moment.now
        run.lines[stage.handler, stage.priority] = Line(stage.position)
    else:
        run.lines[stage.handler, stage.priority].behind.append(stage.position)


def leave(run: Run, stage: Stage, moment: Moment) -> None:
    """Take the stage out of the queue, and let the next in its line have a place there."""
    stage.queued_at = None
    line = run.lines.get((stage.handler, stage.priority))
    if line is None or line.first != stage.position:
        return

    while line.behind and not run.paused:
        following = run.stages.get(line.behind.popleft())
        if following is not None and following is not stage and _is_behind(following):
            following.queued_at, line.first = moment.now, following.position
            moment.touch(run, following)
            return
    del run.lines[stage.handler, stage.priority]


def first(run: Run, stage: Stage) -> Stage | None:
    """The queued stage of the line that this stage belongs to."""
    line = run.lines.get((stage.handler, stage.priority))
    found = None if line is None else run.stages.get(line.first)
    return found if found is not None and found.queued_at is not None and found.lease is None else None


def _is_behind(stage: Stage) -> bool:
    return stage.status is StageStatus.READY and stage.queued_at is None

"""Decides whether a workflow's worker may run steps itself, and on which terms. See `local_steps.py`.

A local step begins before the server knows of it. So it is allowed only if the server would have leased that step at
once, and if the worker can work out all that a task would have told the handler.
"""

from collections.abc import Iterable
from itertools import islice

from perdure._shared import limits
from perdure._shared.enums import StageStatus
from perdure.v1.workflow_pb2 import STEP_KIND_HANDLER, LocalStepTerms
from perdure_server.core.decision import DecisionContext
from perdure_server.core.kinds.workflow import WorkflowKind
from perdure_server.core.model import idempotency
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.workflows import compensations

# A run this close to a limit has its steps dispatched, so that a step which would pass the limit never begins.
_SPARE_STAGES, _SPARE_BYTES = 1_000, 8 * limits.MIB
# Likewise for a workflow this close to its timeout.
_SPARE_SECONDS = 1
# Every turn is sent the context and the names, whether or not it needs them, so they must be small.
_CONTEXT_BYTES = 16 * limits.KIB
_MOST_NAMES = 200
_MOST_SIBLINGS = 200
# The most that the terms and the context can add to a task.
MOST_BYTES = 2 * _CONTEXT_BYTES + (_MOST_NAMES + limits.POLICIES) * (4 * limits.NAME_LENGTH + 16)


def offer(run: Run, stage: Stage, ctx: DecisionContext) -> LocalStepTerms | None:
    """Allow local steps in the turn that has just been leased and return the terms, unless they can't be allowed."""
    lease, workflow = stage.lease, stage.workflow
    assert lease is not None and workflow is not None
    if (terms := renew(run, stage, ctx)) is None:
        return None

    # The turn must not be timed out while a step that the server does not know of is running. See `is_overdue`.
    lease.local_steps_from, lease.timeout = workflow.entry_count, None
    terms.time_micros = round(ctx.now * 1e6)
    terms.key_prefix = idempotency.key_prefix(stage, WorkflowKind.of(stage).continuations, STEP_KIND_HANDLER)
    if run.context_size <= _CONTEXT_BYTES and _is_alone(run, stage) and _index_suffixes(run):
        naming = terms.naming
        naming.position, naming.tag = run.next_position, lease.tag or ""
        naming.suffixes.update(run.highest_suffixes)
    return terms


def renew(run: Run, stage: Stage, ctx: DecisionContext) -> LocalStepTerms | None:
    """Return the terms that can change during a turn, or None if no local step may begin now."""
    workflow = stage.workflow
    assert workflow is not None
    is_allowed = (
        stage.status is StageStatus.RUNNING
        and not run.paused
        and stage.stop_reason is None
        and run.pending_rerun is None
        and workflow.rules > 1
        and workflow.lost_turn is None
        and (stage.deadline is None or stage.deadline > ctx.now + _SPARE_SECONDS)
        and run.stage_count < limits.STAGES - _SPARE_STAGES
        and run.stage_bytes < limits.RUN_BYTES - _SPARE_BYTES
        and not run.keys.has_removed_steps(stage)
        and not compensations.would_wait(run, workflow)
    )
    if not is_allowed:
        return None
    if not ctx.policies:
        return LocalStepTerms()

    limited = ctx.policies.limited_handlers(run)
    return None if "" in limited or stage.handler in limited else LocalStepTerms(limited_handlers=limited)


def is_overdue(stage: Stage, ctx: DecisionContext) -> bool:
    """Return whether the workflow's timeout has passed during a turn with local steps, which no timer ends."""
    return (
        stage.deadline is not None
        and stage.deadline <= ctx.now
        and stage.lease is not None
        and stage.lease.allows_local_steps
    )


def _is_alone(run: Run, workflow: Stage) -> bool:
    """Return whether nothing outside the workflow can add a stage or change the context during its turn."""
    stage = workflow
    while (parent := run.parent_of(stage)) is not None:
        if not (parent.status is StageStatus.SUSPENDED or parent.status.is_terminal):
            return False
        run.children_have_settled(parent)
        unsettled = range(parent.settled_children, len(parent.children))
        if not _is_only_active(run, stage, (parent.children[index] for index in unsettled)):
            return False
        stage = parent
    return _is_only_active(run, stage, run.top_level)


def _is_only_active(run: Run, stage: Stage, positions: Iterable[int]) -> bool:
    siblings = list(islice(run.at(positions), _MOST_SIBLINGS + 1))
    return len(siblings) <= _MOST_SIBLINGS and all(
        each is stage or each.settled or each.status is StageStatus.PENDING for each in siblings
    )


def _index_suffixes(run: Run) -> bool:
    """Bring `run.highest_suffixes` up to date, and return True, unless the run has too many different names."""
    highest = run.highest_suffixes
    for position in reversed(run.stages):
        if position < run.suffixes_known_to or len(highest) > _MOST_NAMES:
            break
        name = run.stages[position].name
        stem, _, suffix = name.rpartition("#")
        if not (stem and suffix.isascii() and suffix.isdigit() and len(suffix) < 9):
            stem, suffix = name, "1"
        highest[stem] = max(highest.get(stem, 1), int(suffix))
    run.suffixes_known_to = run.next_position
    return len(highest) <= _MOST_NAMES

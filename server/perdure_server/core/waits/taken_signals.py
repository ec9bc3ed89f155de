"""What happens to a signal after a wait has taken it: it may be given back, set aside or discarded.

A wait takes a signal before any workflow code has read it. If the code turns out not to use the signal, the wait
gives it back, and it goes to the next wait or stays unread. So each signal is either read once or listed as unread.
"""

import json
from math import inf

from perdure._shared import limits, truncation
from perdure._shared.enums import ErrorCode, StageStatus
from perdure.v1.worker_service_pb2 import Failure
from perdure_server.core.attempts import failures
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import transitions
from perdure_server.core.kinds.run_request import RunRequestKind
from perdure_server.core.kinds.run_start import RunStartKind
from perdure_server.core.kinds.signal_wait import SignalWaitKind, mark_unread, taken_by
from perdure_server.core.kinds.workflow import WorkflowKind
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.model.unread_signals import CallState
from perdure_server.core.waits import calls

_REASON_BYTES = limits.KIB


def deliver_returned(run: Run, ctx: DecisionContext) -> list[Stage]:
    """Offer the signals that were given back to the waiting stages, and return the stages that completed."""
    completed = []
    while run.returned_signals:
        name = run.returned_signals.pop()
        while name in run.unread and (stage := run.first_waiting_for(name)):
            SignalWaitKind.of(stage).complete(run, stage, ctx)
            completed.append(stage)
    return completed


def give_back_unused(run: Run, discarded: Stage, ctx: DecisionContext) -> None:
    """Make the signals that a step consumed unread again, because no code will use the step's outcome.

    If the step is a child workflow, only the signals that it has read since its last effect are given back. An effect
    is a write to the context, an answer to a call, or a step that ran a handler or changed another run.
    """
    if not run.signal_count:
        return

    acted_at, unvisited = _last_effects(run, discarded), [discarded]
    while unvisited:
        stage = unvisited.pop()
        if isinstance(stage.kind, SignalWaitKind):
            stage.kind.give_back(run, stage, ctx)
        if stage.workflow is not None:
            unvisited += [child for child, step in run.steps_of(stage) if step.entry > acted_at[stage]]


def take_again(run: Run, step: Stage, ctx: DecisionContext) -> None:
    """Undo `give_back_unused` for a step whose outcome counts again, because its workflow is being resumed."""
    unvisited = [step] if run.unread else []
    while unvisited:
        stage = unvisited.pop()
        if stage.workflow is not None and stage.status.is_terminal:
            seen = range(1, stage.workflow.consumed + 1)
            unvisited += [
                child
                for child, each in run.steps_of(stage)
                if each.entry in seen and each.given_up_at is None
            ]
        elif isinstance(stage.kind, SignalWaitKind) and (
            signal := run.unread.take(stage.kind.given_back or 0)
        ):
            stage.kind.hold(run, stage, signal, ctx)


def set_aside(run: Run, stage: Stage, reason: str, ctx: DecisionContext) -> None:
    """Fail a wait whose signal's payload the code could not read. No other wait gets the signal.

    A plain signal is listed as unread. A call is answered with the reason instead.
    """
    if not isinstance(stage.kind, SignalWaitKind) or not (signal := stage.kind.release(stage)):
        return

    reason = truncation.cut(reason, _REASON_BYTES)
    if signal.number in run.open_calls:
        text = json.dumps(f"call {signal.name!r} was refused: {reason}")
        calls.answer(run, signal.number, CallState.INVALID, text, ctx)
    else:
        mark_unread(run, signal, ctx).refusal = reason.encode()
    transitions.fail_completed(run, stage, ctx)
    failure = Failure(code=ErrorCode.VALIDATION_ERROR, message=f"the signal was set aside: {reason}")
    failures.set_error(run, stage, failures.stored(failure), ctx)


def discard(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """Delete the payload of the signal that a wait has taken, because the wait itself is about to be deleted."""
    if not isinstance(stage.kind, SignalWaitKind) or not (signal := stage.kind.release(stage)):
        return

    key, signal.unread = (run.id, signal.number), False
    ctx.changes.signals.setdefault(key, signal).spent_at = ctx.now
    ctx.changes.dropped_signals[key] = signal.size
    calls.answer(run, signal.number, CallState.CONTINUED, "", ctx)


def _last_effects(run: Run, root: Stage) -> dict[Stage, int]:
    """Return, for each workflow in the subtree, the last entry on which its code had an effect.

    An effect is a write to the context, an answer to a call, or a request for a step that went on to run a handler or
    change another run.
    """
    acted_at: dict[Stage, int] = {}
    for stage in reversed(list(run.subtree(root))):
        if stage.workflow is not None:
            # If the workflow returned normally, its clean-up steps (in `except` or `finally`) did not act on the result
            # that is being discarded. They count as effects only once the clean-up code has itself read a signal.
            cleanup_counts_from = (
                _first_signal_in_cleanup(run, stage) if stage.status is StageStatus.COMPLETED else 0
            )
            effects = (
                step.asked_at
                for child, step in run.steps_of(stage)
                if (not step.is_cleanup or step.asked_at >= cleanup_counts_from)
                and _had_effect(child, acted_at)
            )
            acted_at[stage] = max(stage.workflow.published_at, max(effects, default=0))
    return acted_at


def _first_signal_in_cleanup(run: Run, workflow: Stage) -> float:
    """Return the first entry that gave a signal to the workflow's clean-up code, or infinity if none did."""
    entries = (
        step.entry
        for child, step in run.steps_of(workflow)
        if step.may_compensate and step.entry and any(map(taken_by, run.subtree(child)))
    )
    return min(entries, default=inf)


def _had_effect(stage: Stage, acted_at: dict[Stage, int]) -> bool:
    if isinstance(stage.kind, WorkflowKind):
        return stage.kind.continuations > 0 or acted_at.get(stage, 0) > 0
    if isinstance(stage.kind, RunStartKind):
        return stage.status is StageStatus.COMPLETED
    if isinstance(stage.kind, RunRequestKind):
        return stage.kind.was_sent and not (stage.step and stage.step.undoes_nothing)
    return stage.kind.runs_handler and (stage.attempt_count > 0 or stage.status is StageStatus.COMPLETED)

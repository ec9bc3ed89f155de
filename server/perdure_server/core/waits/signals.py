"""Where a run's signals are: unread, taken by a wait, given back, or set aside.

A wait takes a signal before any workflow code has read it, so the signal is given back whenever the code
turns out not to use it. It then goes to the next wait, or stays listed as unread.
"""

from perdure._shared import limits, truncation
from perdure._shared.enums import ErrorCode, StageStatus
from perdure.v1.worker_service_pb2 import Failure
from perdure.v1.workflow_pb2 import STEP_KIND_START
from perdure_server.core.attempts import failures
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import transitions
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.model.unread_signals import Signal
from perdure_server.core.payloads import Payload

_REASON_BYTES = limits.KIB


def queue(run: Run, signal: Signal, ctx: DecisionContext) -> None:
    """Queue a signal as unread. One that comes back is older than the rest, and so goes to the front."""
    run.unread.add(_mark_unread(run, signal, ctx))


def take(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """Complete a wait with the oldest unread signal of its name. The caller then advances the graph."""
    assert stage.signal is not None
    signal = run.unread.take_oldest(stage.signal)
    _mark_taken(run, stage, signal, ctx)

    stage.output_size = signal.size
    output = (run.id, stage.position, Payload.OUTPUT.value)
    ctx.copy((run.id, signal.number, Payload.SIGNAL.value), output, signal.size)
    transitions.end(run, stage, StageStatus.COMPLETED, ctx)


def give_back(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """Make the signal that this wait took unread again. The next `graph.advance` offers it to other waits."""
    if stage.signal is None or stage.signal_number is None:
        return

    queue(run, Signal(stage.signal_number, stage.signal, stage.output_size), ctx)
    run.returned_signals.append(stage.signal)
    if stage.step is not None:
        stage.step.returned_signal = stage.signal_number
    stage.signal_number = None
    ctx.touch(run, stage)


def deliver_returned(run: Run, ctx: DecisionContext) -> list[Stage]:
    """Give the signals that came back to the stages that are waiting, and return those stages."""
    completed = []
    while run.returned_signals:
        name = run.returned_signals.pop()
        while name in run.unread and (stage := run.first_waiting_for(name)):
            take(run, stage, ctx)
            completed.append(stage)
    return completed


def give_back_unused(run: Run, discarded: Stage, ctx: DecisionContext) -> None:
    """The outcome of this step will reach no code, so give back the signals whose only trace it was.

    For a child workflow, those are the signals that it has read since it last had an effect.
    """
    if not run.signal_count:
        return

    acted_at, unvisited = _last_effects(run, discarded), [discarded]
    while unvisited:
        stage = unvisited.pop()
        give_back(run, stage, ctx)
        if stage.workflow is not None:
            unvisited += [child for child, step in run.steps_of(stage) if (step.entry or 0) > acted_at[stage]]


def take_again(run: Run, step: Stage, ctx: DecisionContext) -> None:
    """Undo `give_back_unused`, for a step whose outcome counts again because its workflow is resumed."""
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
        elif stage.step is not None and (signal := run.unread.take(stage.step.returned_signal or 0)):
            _mark_taken(run, stage, signal, ctx)


def set_aside(run: Run, stage: Stage, reason: str, ctx: DecisionContext) -> None:
    """The payload does not fit the wait that took it. List the signal as unread, and record the wait as failed."""
    if stage.signal is None or stage.signal_number is None:
        return

    reason = truncation.cut(reason, _REASON_BYTES)
    signal = _mark_unread(run, Signal(stage.signal_number, stage.signal, stage.output_size), ctx)
    signal.refusal = reason.encode()

    stage.status, stage.failing = StageStatus.FAILED, True
    stage.signal_number, stage.output_size = None, 0
    failure = Failure(code=ErrorCode.VALIDATION_ERROR, message=f"the signal was set aside: {reason}")
    failures.set_error(run, stage, failures.stored(failure), ctx)
    ctx.touch(run, stage)


def spend(run: Run, stage: Stage, ctx: DecisionContext) -> None:
    """The wait is to be deleted, so the signal that it took will never be given back."""
    if stage.signal is None or stage.signal_number is None:
        return

    key = (run.id, stage.signal_number)
    signal = Signal(stage.signal_number, stage.signal, stage.output_size, unread=False)
    ctx.changes.signals.setdefault(key, signal).spent_at = ctx.now
    ctx.changes.dropped_signals[key] = stage.output_size
    stage.signal_number = None


def _last_effects(run: Run, root: Stage) -> dict[Stage, int]:
    """By workflow: the last entry on which it published values, or asked for a step that went on to do something."""
    acted_at: dict[Stage, int] = {}
    for stage in reversed(list(run.subtree(root))):
        if stage.workflow is not None:
            # Clean-up on the way out of a function that returns has no part in what the function returns.
            counts_cleanup = stage.status is not StageStatus.COMPLETED
            effects = (
                step.asked_at
                for child, step in run.steps_of(stage)
                if (counts_cleanup or not step.is_cleanup) and _had_effect(child, acted_at)
            )
            acted_at[stage] = max(stage.workflow.published_at, max(effects, default=0))
    return acted_at


def _had_effect(stage: Stage, acted_at: dict[Stage, int]) -> bool:
    if stage.is_workflow:
        return stage.continuations > 0 or acted_at.get(stage, 0) > 0
    if stage.step is not None and stage.step.kind == STEP_KIND_START:
        return stage.status is StageStatus.COMPLETED
    return bool(stage.handler) and (stage.attempt_count > 0 or stage.status is StageStatus.COMPLETED)


def _mark_unread(run: Run, signal: Signal, ctx: DecisionContext) -> Signal:
    # If the signal came in this very transaction, its row is still to be made from the first copy.
    signal = ctx.changes.signals.setdefault((run.id, signal.number), signal)
    signal.unread = True
    run.unread_count += 1
    ctx.touch(run)
    return signal


def _mark_taken(run: Run, stage: Stage, signal: Signal, ctx: DecisionContext) -> None:
    """The signal has just been removed from its queue."""
    signal.unread = False
    run.unread_count -= 1
    ctx.changes.signals[run.id, signal.number] = signal

    stage.signal_number = signal.number
    if stage.step is not None:
        stage.step.returned_signal = None
        run.note_wait(stage)
    ctx.touch(run, stage)

"""What a run's end means for its callers, its entity and other runs."""

from perdure._shared.enums import RunStatus
from perdure_server.core.coordination import entity_state
from perdure_server.core.decision import DecisionContext
from perdure_server.core.kinds.signal_wait import SignalWaitKind
from perdure_server.core.model.run import Run
from perdure_server.core.model.unread_signals import CallState
from perdure_server.core.waits import calls


def apply(run: Run, ctx: DecisionContext) -> None:
    """Do what must commit together with the run's end, and ask for a follow-up if that has more to do."""
    if run.open_calls:
        _close_calls(run, ctx)
    if run.entity_call is not None:
        entity_state.finish(run, run.entity_call, ctx)

    if (admission := run.admission) is not None:
        run.is_waiting = admission.is_replaced = False
        admission.needs_successor = run.status is RunStatus.COMPLETED and any(
            signal.came_with_start for signal in run.unread
        )
    if admission is not None or run.is_watched or run.follow_up_at is not None:
        ctx.follow_up(run)


def _close_calls(run: Run, ctx: DecisionContext) -> None:
    # The callers are told that their calls failed, so a rerun must not give those calls to the code again.
    for stage in run.stages.values():
        if isinstance(stage.kind, SignalWaitKind) and stage.kind.taken in run.open_calls:
            stage.kind.release(stage)
            ctx.touch(run, stage)
    for number in sorted(run.open_calls):
        calls.answer(run, number, CallState.RUN_ENDED, "", ctx)

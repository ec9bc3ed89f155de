"""Refuses a wait for another run that would close a cycle of runs which wait for each other.

A run waits for the runs whose ends its steps await. A run that has yet to get its key waits for the run that has it. A
run also waits for one that it has called, but only if that run has nothing else open, since any task might reply.

A run that gets a key has no waiting steps yet, so the check is made for each new step. Every run on the way is locked,
so two servers can't each add half of a cycle.
"""

from collections.abc import Iterator
from typing import NamedTuple

from perdure._shared.enums import StageStatus
from perdure._shared.errors import Conflict
from perdure_server.core.changes import Inheritance
from perdure_server.core.coordination.store import CoordinationStore
from perdure_server.core.decision import DecisionContext
from perdure_server.core.kinds.run_request import RunRequestKind
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage

_NAMES_SHOWN = 20


class _Wait(NamedTuple):
    waiter: Run
    target_id: str
    is_call: bool
    # The number of the call, unless it is yet to be sent.
    number: int = 0


def refuse_cycle(
    waiter: Run,
    step: Stage,
    target_id: str | None,
    store: CoordinationStore,
    ctx: DecisionContext,
    *,
    is_call: bool = False,
) -> None:
    """Raise `Conflict` if the waiter's new step would wait for a run that is the waiter, or that waits for it.

    With `is_call`, the step waits for that run's answer, and otherwise for its end.
    """
    if target_id is None or not (waiter.has_key_slot or waiter.is_watched or waiter.id == target_id):
        return

    # For each run that was reached, the run that waits for it.
    reached_from: dict[str, Run] = {}
    unvisited = [_Wait(waiter, target_id, is_call)]
    while unvisited and waiter.id not in reached_from:
        wait = unvisited.pop()
        run = None if wait.target_id in reached_from else store.run(waiter.app, wait.target_id)
        if run is None or run.status.is_terminal or (wait.number and wait.number not in run.open_calls):
            continue
        steps = _waiting_steps(run)
        if not wait.is_call or _cannot_answer(run, [step] if run is waiter else steps):
            reached_from[run.id] = wait.waiter
            unvisited += _waits_of(run, steps, store)

    if waiter.id in reached_from:
        cycle = _cycle(waiter, reached_from)
        # The message shows other runs' keys, which may contain their secrets.
        ctx.changes.inherited_masks += [
            Inheritance(waiter.id, run.id) for run in cycle if run and run is not waiter
        ]
        names = " -> ".join(map(_name, cycle))
        raise Conflict(f"waiting would be a deadlock, since each of these waits for the next: {names}")


def _waiting_steps(run: Run) -> list[Stage]:
    """Return the run's steps that wait for other runs, and drop all else from its index of them."""
    stages = filter(None, map(run.stages.get, sorted(run.run_waits)))
    steps = [stage for stage in stages if RunRequestKind.of(stage).watch(run, stage)]
    run.run_waits = {stage.position for stage in steps}
    return steps


def _waits_of(run: Run, steps: list[Stage], store: CoordinationStore) -> Iterator[_Wait]:
    name = run.key_queue
    if run.is_waiting and name and not run.has_key_slot and (holder := store.queue(run.app, name).holder):
        yield _Wait(run, holder, is_call=False)
    for kind in map(RunRequestKind.of, steps):
        yield _Wait(run, kind.target_id or "", kind.number > 0, kind.number)


def _cannot_answer(run: Run, steps: list[Stage]) -> bool:
    """Return whether none of the run's code can go on before the run has its turn, or its only step has ended."""
    if run.is_waiting or len(steps) != 1:
        return run.is_waiting
    workflows = list(run.ancestors(steps[0]))
    return run.open_count == 1 + len(workflows) and all(
        each.status is StageStatus.SUSPENDED for each in workflows
    )


def _cycle(waiter: Run, reached_from: dict[str, Run]) -> list[Run | None]:
    """Return the runs to name, from the waiter back to the waiter. None stands for those that there is no room for."""
    runs = [waiter]
    while (run := reached_from[runs[-1].id]) is not waiter:
        runs.append(run)
    # A run that waits for its key is left out, since the next run has the same name and key.
    shown: list[Run | None] = [run for run in (waiter, *reversed(runs)) if not run.is_waiting]
    if len(shown) > _NAMES_SHOWN:
        shown[_NAMES_SHOWN - 2 : -1] = [None]
    return shown


def _name(run: Run | None) -> str:
    if run is None:
        return "..."
    return f"run {run.id}" if run.key is None else f"{run.name} {run.key!r}"

"""Refuses a wait for another run that would close a cycle of runs which wait for each other.

A run waits for the runs whose ends its steps await. A run that has yet to get its key waits for the run that has it. A
run that gets a key has no waiting steps yet, so only a new step can close a cycle. Every run on the way is locked, so
two servers can't each add half of one.
"""

from collections.abc import Iterator

from perdure._shared.errors import Conflict
from perdure_server.core.changes import Inheritance
from perdure_server.core.coordination.store import CoordinationStore
from perdure_server.core.decision import DecisionContext
from perdure_server.core.kinds.run_request import RunRequestKind
from perdure_server.core.model.run import Run

_NAMES_SHOWN = 20


def refuse_cycle(waiter: Run, target_id: str | None, store: CoordinationStore, ctx: DecisionContext) -> None:
    """Raise `Conflict` if the run with this id is `waiter`, or waits for it, directly or not."""
    if target_id is None or not (waiter.has_key_slot or waiter.is_watched or waiter.id == target_id):
        return

    # For each run that was reached, the run that waits for it.
    reached_from: dict[str, Run] = {target_id: waiter}
    unvisited = [target_id]
    while unvisited and waiter.id not in reached_from:
        run = store.run(waiter.app, unvisited.pop())
        if run is not None and not run.status.is_terminal:
            for awaited in _awaited_by(run, store):
                if awaited not in reached_from:
                    reached_from[awaited] = run
                    unvisited.append(awaited)

    if waiter.id in reached_from:
        cycle = _cycle(waiter, reached_from)
        # The message shows other runs' keys, which may contain their secrets.
        ctx.changes.inherited_masks += [
            Inheritance(waiter.id, run.id) for run in cycle if run and run is not waiter
        ]
        names = " -> ".join(map(_name, cycle))
        raise Conflict(f"waiting would be a deadlock, since each of these waits for the next: {names}")


def _awaited_by(run: Run, store: CoordinationStore) -> Iterator[str]:
    if run.is_waiting and (name := run.key_queue) and not run.has_key_slot:
        yield from filter(None, [store.queue(run.app, name).holder])

    for position in sorted(run.run_waits):
        stage = run.stages.get(position)
        watch = stage and RunRequestKind.of(stage).watch(run, stage)
        if watch and not watch.number:
            yield watch.target_id
        else:
            run.run_waits.remove(position)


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

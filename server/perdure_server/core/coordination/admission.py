"""Decides when a run that waits for its turn may begin.

A key and an `open_runs` limit are the same thing: a queue with some slots, of which a key has one. A run takes a slot
in each of its queues in turn, and waits in the first that has none free. It keeps its slots until it ends. All runs
take their slots in the same order, with the key first, so runs can't block each other in a circle.

A debounced or delayed run can have its key before its time has come. It asks for the slots of limits only then. A
delayed run that is to queue behind others waits until then in a queue with no slots, where a later start can find it.
"""

from math import inf

from perdure._shared.enums import StageStatus
from perdure_server.core.coordination import debounce, entity_state
from perdure_server.core.coordination.store import CoordinationStore, NotYet, existing_run
from perdure_server.core.costs import VISIT_COST
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import progress, transitions
from perdure_server.core.model.admission import (
    Admission,
    AdmissionQueue,
    is_of_delayed,
    limiter_of,
    queue_of_delayed,
)
from perdure_server.core.model.run import Run
from perdure_server.core.runs import control


def needed_queues(run: Run, ctx: DecisionContext) -> list[str]:
    """Return the queues in which the run should now have a slot or be waiting for one, in order."""
    if run.status.is_terminal:
        return []
    of_key = [name] if (name := run.key_queue) else []
    if run.is_waiting and run.is_delayed(ctx.now):
        # If the start did not join the key's queue, the run does so only when it is due.
        return of_key if run.has_key_slot or run.queue == name else list(map(queue_of_delayed, of_key))
    return of_key + ctx.policies.run_queues(run) if ctx.policies else of_key


def queues_to_update(run: Run, admission: Admission, ctx: DecisionContext) -> set[str]:
    """Return the queues that `update` is likely to need."""
    needed = needed_queues(run, ctx)
    if run.queue is not None and run.queue in needed:
        return set()
    return {*needed, *filter(None, [run.queue])} ^ set(admission.slots)


def may_begin(run: Run, ctx: DecisionContext) -> bool:
    admission = run.admission
    return (
        run.is_waiting
        and admission is not None
        and not admission.is_replaced
        and not run.is_delayed(ctx.now)
        and all(name in admission.slots for name in needed_queues(run, ctx))
    )


def update(run: Run, admission: Admission, store: CoordinationStore, ctx: DecisionContext) -> None:
    """Give up the slots that the run no longer needs, and take those that it does need, or wait for one."""
    needed = needed_queues(run, ctx)
    missing = [name for name in needed if name not in admission.slots]
    # After a policy has changed, a waiting run may have a slot that comes later in the order than one that it lacks.
    kept = needed[: needed.index(missing[0])] if missing and run.is_waiting else needed

    for name in [name for name in admission.slots if name not in kept]:
        _release(run, admission, store.queue(run.app, name), store, ctx)
    missing = [name for name in needed if name not in admission.slots]
    if run.queue is not None and [run.queue] != missing[:1]:
        _stop_waiting(run, missing[:1], store, ctx)

    for name in missing:
        if run.queue is None:
            join(run, store.queue(run.app, name), store, ctx)


def join(run: Run, queue: AdmissionQueue, store: CoordinationStore, ctx: DecisionContext) -> None:
    """Take a slot, or else wait for one at the back of the queue.

    A run that is already under way takes a slot even if none is free, since its policy came later than it did.
    """
    queue.last_ticket += 1
    if not run.is_waiting or (not queue.waiting and _has_free_slot(queue, ctx)):
        _take_slot(run, queue, queue.last_ticket, ctx)
    else:
        run.queue, run.ticket = queue.name, queue.last_ticket
        queue.waiting += 1
        store.note_queued(run)
        ctx.touch(run)


def is_due(queue: AdmissionQueue, ctx: DecisionContext) -> bool:
    """Return whether `review` has anything to do."""
    return queue.cancelled_to < queue.replaced_to or (queue.waiting > 0 and _has_free_slot(queue, ctx))


def review(queue: AdmissionQueue, store: CoordinationStore, ctx: DecisionContext) -> None:
    """Tell the queue's replaced runs to cancel themselves, and give its free slots to the runs that are first."""
    while queue.cancelled_to < queue.replaced_to:
        store.check_budget()
        _mark_next_replaced(queue, store, ctx)

    while is_due(queue, ctx):
        store.check_budget()
        run = store.first_waiting(queue)
        assert run is not None, f"an admission queue counts {queue.waiting} waiting runs, but has none"
        ticket = run.ticket or 0
        _leave(run, queue, ctx)
        _take_slot(run, queue, ticket, ctx)
        ctx.follow_up(run)


def begin(run: Run, store: CoordinationStore, ctx: DecisionContext) -> None:
    """Let the run's stages begin, if it is the run's turn."""
    if run.admission is None or not may_begin(run, ctx):
        return
    if _release_excess(run, run.admission, store, ctx):
        ctx.follow_up(run)
        return
    debounce.close(run, store, ctx)
    error = run.entity_call and entity_state.begin(run, run.entity_call, store, ctx)
    run.is_waiting = False
    ctx.touch(run)
    if error:
        progress.fail(run, run.stages[0], error, ctx)
        return

    ctx.spend(len(run.stages) * VISIT_COST)
    begun = []
    for stage in list(run.stages.values()):
        if stage.status is StageStatus.READY:
            transitions.move(run, stage, StageStatus.READY, ctx)
        elif stage.status is StageStatus.SLEEPING and stage.due_at is None:
            progress.begin(run, stage, ctx)
            begun.append(stage)
    progress.advance(run, begun, ctx)


def cancel_if_replaced(run: Run, store: CoordinationStore, ctx: DecisionContext) -> None:
    if run.admission is not None and run.admission.is_replaced:
        run.admission.is_replaced = False
        control.cancel(run, ctx)


def apply_policy_change(run: Run, store: CoordinationStore, ctx: DecisionContext) -> None:
    """Bring an open run under the `open_runs` limits that now match it, and out of those that no longer do."""
    if run.status.is_terminal:
        return
    if run.admission is None:
        run.admission, run.is_waiting = Admission(), _is_still_delayed(run, ctx)
    ctx.follow_up(run)
    if run.is_waiting:
        _release_excess(run, run.admission, store, ctx)
    update(run, run.admission, store, ctx)
    if run.queue is not None:
        # The queue may have more slots than before. The engine reviews every queue that a transaction has read.
        store.queue(run.app, run.queue)


def require_followed_up(run: Run) -> None:
    """Put off a rerun or a deletion of an ended run until the run has left its queues and told its watchers."""
    if run.status.is_terminal and run.follow_up_at is not None:
        raise NotYet


def _is_still_delayed(run: Run, ctx: DecisionContext) -> bool:
    """Return whether the run waits out its delay. The time alone does not tell, since the clock can go back."""
    return run.is_delayed(ctx.now) and all(
        stage.status is StageStatus.PENDING
        or (stage.status is StageStatus.SLEEPING and stage.due_at == run.starts_at)
        for stage in run.stages.values()
    )


def _has_free_slot(queue: AdmissionQueue, ctx: DecisionContext) -> bool:
    return queue.held < _slot_count(queue, ctx)


def _slot_count(queue: AdmissionQueue, ctx: DecisionContext) -> float:
    if (limiter := limiter_of(queue.name)) is None:
        return 0 if is_of_delayed(queue.name) else 1
    policy = ctx.policies.of_limiter(queue.app, limiter)
    return (policy and policy.open_runs) or inf


def _take_slot(run: Run, queue: AdmissionQueue, ticket: int, ctx: DecisionContext) -> None:
    assert run.admission is not None
    run.admission.slots.append(queue.name)
    queue.held += 1
    if queue.name == run.key_queue:
        queue.holder, queue.holder_ticket = run.id, ticket
    ctx.touch(run)


def _release(
    run: Run, admission: Admission, queue: AdmissionQueue, store: CoordinationStore, ctx: DecisionContext
) -> None:
    """Give up a slot. The slot of a key goes to the run's successor, if it has a new one, ahead of the queue."""
    successor = store.run(run.app, admission.successor) if admission.successor and queue.holder else None
    admission.slots.remove(queue.name)
    queue.held -= 1
    queue.holder = None
    ctx.touch(run)

    if successor is not None and successor.is_waiting and successor.queue is None:
        _take_slot(successor, queue, queue.holder_ticket, ctx)
        ctx.follow_up(successor)
        # A start replaced the run just as it completed, so that start replaces the successor too.
        if queue.holder_ticket <= queue.cancelled_to:
            _mark_replaced(successor, ctx)


def _release_excess(run: Run, admission: Admission, store: CoordinationStore, ctx: DecisionContext) -> bool:
    """Give up a waiting run's slots in limits that are exceeded, and return whether it had any.

    The run may have taken such a slot before the limit was lowered, or before the runs under way were counted.
    """
    queues = [store.queue(run.app, name) for name in admission.slots if limiter_of(name)]
    exceeded = [queue for queue in queues if queue.held > _slot_count(queue, ctx)]
    for queue in exceeded:
        _release(run, admission, queue, store, ctx)
    return bool(exceeded)


def _stop_waiting(run: Run, following: list[str], store: CoordinationStore, ctx: DecisionContext) -> None:
    """Take the run out of its queue. If a start has replaced the runs there, this one is still cancelled."""
    queue = store.queue(run.app, run.queue or "")
    # Reading a queue may raise `NotYet`, so the next ones are read before anything is changed.
    for name in following:
        store.queue(run.app, name)
    if queue.cancelled_to < (run.ticket or 0) <= queue.replaced_to:
        _mark_replaced(run, ctx)
    _leave(run, queue, ctx)


def _leave(run: Run, queue: AdmissionQueue, ctx: DecisionContext) -> None:
    run.queue = run.ticket = None
    queue.waiting -= 1
    ctx.touch(run)


def _mark_next_replaced(queue: AdmissionQueue, store: CoordinationStore, ctx: DecisionContext) -> None:
    if queue.holder is not None and queue.cancelled_to < queue.holder_ticket:
        run, ticket = existing_run(store, queue.app, queue.holder), queue.holder_ticket
    else:
        found = store.first_waiting(queue, queue.cancelled_to)
        if found is None:
            queue.cancelled_to = queue.replaced_to
            return
        run, ticket = found, found.ticket or 0

    queue.cancelled_to = min(ticket, queue.replaced_to)
    if ticket <= queue.replaced_to:
        _mark_replaced(run, ctx)


def _mark_replaced(run: Run, ctx: DecisionContext) -> None:
    if run.admission is not None and not run.status.is_terminal:
        run.admission.is_replaced = True
        ctx.follow_up(run)

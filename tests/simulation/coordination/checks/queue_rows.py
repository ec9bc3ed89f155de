"""The rows of the admission queues and of the watches agree with those of the runs, after every commit."""

from collections import defaultdict

from perdure_server.core.kinds.run_request import RunRequestKind
from perdure_server.core.model.admission import is_of_delayed, limiter_of
from tests.simulation.timeline import require


def check(change):
    stored = change.stored
    holders, waiting = defaultdict(list), defaultdict(list)
    for run in stored.runs.values():
        for name in run.admission.slots if run.admission else ():
            holders[name].append(run.id)
        if run.queue is not None:
            waiting[run.queue].append(run.ticket)

    used = holders.keys() | waiting.keys()
    require(
        used == stored.queues.keys(),
        "the queues are not those of the runs:",
        sorted(used ^ stored.queues.keys()),
    )
    for name, queue in stored.queues.items():
        _check_queue(queue, holders[name], waiting[name])
    for run in change.commit.runs.values():
        _check_run(stored, run)
    _check_watches(stored)


def check_nothing_is_left(stored):
    left = [*stored.queues, *sorted(stored.watches)]
    left += [run.id for run in stored.runs.values() if run.follow_up_at is not None or run.is_waiting]
    require(not left, "a queue, a watch or a follow-up is left at the end:", *left)


def _check_queue(queue, holders, tickets):
    counts = (len(holders), len(tickets))
    require((queue.held, queue.waiting) == counts, "a queue miscounts its runs:", queue, counts)
    is_ordered = len(set(tickets)) == len(tickets) and max(tickets, default=0) <= queue.last_ticket
    require(is_ordered, "a queue's tickets give no order:", queue, tickets)
    if is_of_delayed(queue.name):
        require(not holders, "a queue of delayed runs has given a slot:", queue)
    elif limiter_of(queue.name) is None:
        require(holders == [queue.holder] * bool(queue.holder), "a key has another holder:", queue, holders)
        require(holders or queue.is_due, "a key is free, and nothing will pass it on:", queue)


def _check_run(stored, run):
    is_followed_up = run.follow_up_at is None
    if run.status.is_terminal:
        has_place = run.queue is not None or (run.admission and run.admission.slots)
        require(not (has_place and is_followed_up), "an ended run keeps its place:", run.id)
    elif run.is_waiting:
        # A successor gets the key from its predecessor's follow-up, which may have to wait for a lock.
        is_awaited = any(
            each.follow_up_at is not None and each.has_key_slot and each.admission.successor == run.id
            for each in stored.runs.values()
        )
        require(run.queue is not None or not is_followed_up or is_awaited, "a run waits for nothing:", run.id)
        for stage in stored.present_stages(run.id).values():
            is_active = stage.status == "RUNNING" or stage.queued_at is not None
            require(not is_active, "a waiting run has a leased or offered stage:", run.id, stage.name)
    else:
        require(run.queue is None, "a run is under way while it waits in a queue:", run.id)
        require(run.key is None or run.has_key_slot, "a run is under way without its key:", run.id)


def _check_watches(stored):
    for run in stored.open_runs():
        for stage in stored.present_stages(run.id).values():
            kind = stage.kind
            if not isinstance(kind, RunRequestKind) or stage.status != "SUSPENDED" or not kind.was_sent:
                continue

            is_stored = (kind.target_id, kind.number, run.id, stage.position) in stored.watches
            target = stored.runs.get(kind.target_id)
            require(is_stored and target, "a step waits for a run, and has no watch:", run.id, stage.name)
            call = stored.signals[target.id].get(kind.number)
            is_over = target.status.is_terminal or (call is not None and call.call != "OPEN")
            is_told = not is_over or target.follow_up_at is not None
            require(is_told, "a step waits for what has already happened:", run.id, stage.name)

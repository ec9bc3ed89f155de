"""Each check of keys, entities and requests notices when the engine's rule behind it is broken."""

import re

import pytest

from perdure_server.core.coordination import (
    admission,
    debounce,
    entity_state,
    requests,
    starts,
    successors,
    watches,
)
from perdure_server.core.kinds.run_request import RunRequestKind
from perdure_server.core.waits import calls
from perdure_server.engine.coordination.follow_ups import FollowUps
from perdure_server.engine.coordination.store import Store
from tests.simulation.batch import Batch
from tests.simulation.coordination.programs import Account

_MOST_SEEDS = 40


def nothing(*_, **__):
    return None


def always_free(original, queue, ctx):
    return True


def one_slot_too_many(original, queue, ctx):
    return original(queue, ctx) + queue.name.startswith("policy")


def second_first(original, store, queue, after_ticket=0):
    first = original(store, queue, after_ticket)
    return (first and original(store, queue, first.ticket)) or first


def leave_uncounted(original, run, queue, ctx):
    original(run, queue, ctx)
    queue.waiting += run.status.is_terminal


def replace_nothing(original, request, prepared, queue, store, ctx):
    replaced_to, run = queue.replaced_to, original(request, prepared, queue, store, ctx)
    queue.replaced_to = replaced_to
    return run


def ignore_id(original, request, store, ctx):
    return original(request._replace(idempotency_key=""), store, ctx)


def move_nowhere(original, signal, run, successor, ctx):
    original(signal, run, successor, ctx)
    ctx.changes.signals[successor.id, successor.signal_count].unread = False
    ctx.changes.signals[successor.id, successor.signal_count].spent_at = ctx.now


def append_twice(original, *arguments):
    original(*arguments)
    original(*arguments)


def drop_new_state(original, run, call, ctx):
    call.new_state_size = 0
    original(run, call, ctx)


def answer_again(original, run, number, state, text, ctx):
    original(run, number, state, text, ctx)
    for earlier in range(1, number or 0):
        if text and earlier not in run.open_calls:
            ctx.store(calls.answer_key(run.id, earlier), text)


def signal_twice(original, sender, request):
    original(sender, request)
    return original(sender, request)


def keep_watch(original, watch, target, store, ctx):
    original(watch, target, store, ctx)
    ctx.set_watch(watch, exists=True)


def never_due(original, follow_ups, txn):
    follow_ups.next_due = float("inf")


def forget_entity(original, sender, call):
    original(sender, call)
    RunRequestKind.of(sender._stage).calls_entity = False


def no_refund(original, account, transfer_id, amount):
    is_refund = account.book[-1:] == [[transfer_id, -amount]]
    original(account, transfer_id, 0 if is_refund else amount)


# Each has the feature that is played, the function that is replaced, its replacement, and what the check then says.
BREAKAGES = [
    ("keys", admission, "_has_free_slot", always_free, "two runs of a key overlap"),
    ("keys", Store, "first_waiting", second_first, "got its key out of order"),
    ("keys", admission, "_leave", leave_uncounted, "queues are not those of the runs|miscounts its runs"),
    ("keys", starts, "deciding_run", nothing, "passed over its key's open run"),
    ("keys", starts, "_create", replace_nothing, "a replaced run is not being cancelled"),
    ("keys", FollowUps, "note_left", never_due, "a follow-up is overdue"),
    ("open_runs", admission, "_slot_count", one_slot_too_many, "open_runs limit is exceeded"),
    ("start_signals", successors, "_to_pass_on", nothing, "got no successor"),
    ("start_signals", successors, "_move", move_nowhere, "a message was lost"),
    ("debounce", debounce, "_append", append_twice, "a window's input is not that of its starts"),
    ("entities", starts, "start", ignore_id, "a repeated id got another run"),
    ("entities", entity_state, "finish", drop_new_state, "not what its completed calls left"),
    ("entities", Account, "_enter", no_refund, "a transfer changed the total"),
    ("entities", requests._Sender, "_call_entity", forget_entity, "transfer changed the total"),
    ("entities", watches, "relay", nothing, "waits for what has already happened"),
    ("entities", watches, "_relay_one", keep_watch, "is left at the end"),
    ("calls", Store, "signal_with_id", nothing, "a call was delivered twice"),
    ("calls", calls, "answer", answer_again, "a call has two answers"),
    ("calls", requests._Sender, "_signal", signal_twice, "request took effect twice"),
]


def complaint_of(seed, feature):
    try:
        Batch(features=[feature]).play(seed)
    except AssertionError as failure:
        return str(failure)
    return ""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("feature", "owner", "name", "broken", "complaint"), BREAKAGES, ids=[each[-1] for each in BREAKAGES]
)
def test_a_broken_rule_is_noticed(monkeypatch, feature, owner, name, broken, complaint):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: broken(original, *arguments))

    # In some seeds another check notices first.
    assert any(re.search(complaint, complaint_of(seed, feature)) for seed in range(_MOST_SEEDS))

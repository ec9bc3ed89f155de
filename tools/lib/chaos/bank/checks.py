"""The guarantees of entities. Each check yields one sentence for each violation.

A restore takes all the accounts back to one moment, so the total must hold even then. It excuses only what a caller
was told of a run that it removed or set back.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import groupby, pairwise
from math import inf

from lib.chaos.bank.accounts import OPENING_BALANCE
from lib.chaos.bank.records import main_stage, outcome_of, transfer_of
from lib.chaos.evidence import Evidence
from lib.chaos.ledger import Event
from lib.chaos.lost_entries import CLOCK_SECONDS, losses_around
from perdure import RunStatus


def _the_total_is_conserved(evidence: Evidence) -> Iterator[str]:
    accounts = evidence.bank.accounts
    total, opening = sum(each.balance for each in accounts.values()), OPENING_BALANCE * len(accounts)
    if total != opening:
        yield f"the accounts began with {opening}, and have {total}"
    for key, account in accounts.items():
        if not 0 <= account.balance == OPENING_BALANCE + sum(line.amount for line in account.book):
            yield f"account {key} has {account.balance}, which is negative or does not follow from its book"


def _calls_take_effect_once(evidence: Evidence) -> Iterator[str]:
    bank = evidence.bank
    stored = Counter((transfer_of(run), run.method or run.name) for run in bank.runs.values())
    yield from (f"{name} has {count} runs of {what}" for (name, what), count in stored.items() if count > 1)

    entered = defaultdict(list)
    for key, account in bank.accounts.items():
        for line in account.book:
            entered[line.transfer].append((key, line.amount))
        completed = sorted(run.id for run in bank.calls_of(key) if run.status is RunStatus.COMPLETED)
        if completed != sorted(run_id for run_id, _ in groupby(line.run for line in account.book)):
            yield f"the book of account {key} does not have each of its completed calls once"

    outcomes = {transfer_of(run): outcome_of(run) or "" for run in bank.transfers()}
    for order in bank.orders:
        receivers = {"paid": order.payee, "deadlock": order.payer}
        receiver = receivers.get(outcome := outcomes.get(order.id, "missing"))
        due = [(order.payer, -order.amount), (receiver, order.amount)] if receiver else []
        if sorted(entered[order.id]) != sorted(due):
            yield f"{order} is {outcome or 'unfinished'}, and the books have {entered[order.id]}"


def _callers_get_the_stored_outcome(evidence: Evidence) -> Iterator[str]:
    bank, acknowledged = evidence.bank, evidence.entries(Event.ORDERED)
    for run in bank.runs.values():
        if outcome_of(run) is None:
            yield f"run {run.id} ({run.name}) is {run.status}: {run.error.message if run.error else run.waiting_on}"
    for name in sorted({order.id for order in bank.orders} - {entry.stage for entry in acknowledged}):
        yield f"{name} was never acknowledged"

    lost = {each.run for each in acknowledged if each.run not in bank.runs and losses_around(each, evidence)}
    told = {(entry.run, entry.asked_at) for entry in evidence.entries(Event.SETTLED)}
    for entry in acknowledged:
        if entry.run not in bank.runs and entry.run not in lost:
            yield f"{entry.stage} was acknowledged as run {entry.run}, which does not exist"
        elif (entry.run, entry.asked_at) not in told:
            yield f"a caller of {entry.stage} was not told its outcome in time"

    for entry in evidence.entries(Event.SETTLED):
        stored = bank.runs.get(entry.run)
        if entry.run in lost or (
            stored and (transfer_of(stored), outcome_of(stored)) == (entry.stage, entry.detail)
        ):
            continue
        ended_at = stored.ended_at.timestamp() if stored and stored.ended_at else 0
        if not any(ended_at > loss.until - CLOCK_SECONDS for loss in losses_around(entry, evidence)):
            yield f"a caller of {entry.stage} got {entry.detail}, but its run gives {stored and outcome_of(stored)}"


def _calls_are_in_order(evidence: Evidence) -> Iterator[str]:
    """Check that no call is in its book before one that was acknowledged before the first was even sent."""
    sent: dict[str, float] = {}
    acknowledged: dict[str, float] = defaultdict(lambda: inf)
    for entry in evidence.entries(Event.ORDERED):
        sent[entry.stage] = min(sent.get(entry.stage, inf), entry.asked_at)
        acknowledged[entry.run] = min(acknowledged[entry.run], entry.at)

    for key, account in evidence.bank.accounts.items():
        latest = -inf
        for line in account.book:
            if acknowledged[line.run] < latest:
                yield f"account {key} ran call {line.run} after a call that was sent later"
            latest = max(latest, sent.get(line.transfer, -inf))


def _calls_do_not_overlap(evidence: Evidence) -> Iterator[str]:
    for key in evidence.bank.accounts:
        spans = sorted(
            (attempts[0].started_at.timestamp(), run.ended_at.timestamp() if run.ended_at else inf, run.id)
            for run in evidence.bank.calls_of(key)
            if (attempts := main_stage(run).attempts)
        )
        for (_, ended_at, one), (began_at, _, other) in pairwise(spans):
            if began_at < ended_at - CLOCK_SECONDS:
                yield f"call {other} of account {key} began {ended_at - began_at:.2f} s before call {one} ended"


CHECKS: dict[str, Callable[[Evidence], Iterator[str]]] = {
    "the accounts' total conserved": _the_total_is_conserved,
    "each call of an entity took effect once": _calls_take_effect_once,
    "every transfer ended as its callers were told": _callers_get_the_stored_outcome,
    "each key's calls in order": _calls_are_in_order,
    "no two runs of a key overlapped": _calls_do_not_overlap,
}

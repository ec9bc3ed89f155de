"""An entity's state changes only with a completed call, each call takes effect once, and transfers keep the total."""

import json
from collections import Counter

from perdure_server.core.payloads import Payload
from tests.simulation.coordination.programs import OPENING_BALANCE
from tests.simulation.timeline import require


class Accounts:
    def __init__(self):
        # The entries that the completed calls have added, by the account's key.
        self._books = {}
        # The id of the transfer that each run is a part of.
        self._transfers = {}
        # The transfers that may be half done, because an operator has rerun or skipped a part of them, cancelled one of
        # their calls, or cancelled them by force.
        self._disturbed = set()

    def check(self, change):
        for run in change.new_runs():
            if run.name.startswith(("Account", "transfer")):
                self._transfers[run.id] = change.value(run.id, 0, Payload.INPUT)["id"]
        for run in [*change.commit.runs.values(), *change.commit.deleted_runs.values()]:
            is_cut_short = run.id in change.cancels and (
                change.cancels[run.id] or run.entity_call is not None
            )
            if run.id in self._transfers and (run.id in change.rewound or is_cut_short):
                self._disturbed.add(self._transfers[run.id])
        for run in change.new_runs():
            if run.entity_call is not None:
                self._check_is_only_one(change, run)

        # Several calls of a key can complete in one commit, and must have done so in the order of their tickets.
        completed = [(run, result) for run, result in change.completed() if run.id in self._transfers]
        for run, result in sorted(completed, key=lambda each: _place(change.before(each[0].id))):
            if run.entity_call is not None:
                book = self._books.setdefault(run.key, [])
                require(
                    result["found"] == len(book), "a call began with a stale state:", run.id, result, book
                )
                book += result["added"]
            if "outcome" in result:
                change.tally[f"transfers that ended as {result['outcome']}"] += 1
        for key in sorted({*self._books, *change.stored.entities}):
            book, state = self._books.get(key, []), _state(change.stored, key)
            due = {"balance": OPENING_BALANCE + sum(amount for _, amount in book), "book": book}
            require(state == due, "an entity's state is not what its completed calls left:", key, state, due)

    def check_total(self, stored, tally):
        sums = Counter()
        for key in stored.entities:
            for transfer_id, amount in _state(stored, key)["book"]:
                sums[transfer_id] += amount
        broken = {each: total for each, total in sums.items() if total and each not in self._disturbed}
        require(not broken, "a transfer changed the total:", broken)
        tally["transfers that kept the total"] += len(sums.keys() - self._disturbed)

    def _check_is_only_one(self, change, run):
        """Check that no other stored call has the same entity, method and input."""

        def identity(each):
            return each.key, each.entity_call.method, change.value(each.id, 0, Payload.INPUT)

        calls = [each for each in change.stored.runs.values() if each.entity_call is not None]
        same = [each.id for each in calls if identity(each) == identity(run)]
        # A transfer whose id is used again after its run was deleted makes its calls again.
        has_run_twice = [*self._transfers.values()].count(self._transfers[run.id]) > sum(
            self._transfers.get(each) == self._transfers[run.id] for each in change.stored.runs
        )
        is_excused = run.entity_call.method == "add" and (
            has_run_twice or self._transfers[run.id] in self._disturbed
        )
        require(len(same) == 1 or is_excused, "a call was stored twice:", *same)


def _place(run):
    return (run and run.ticket) or 0


def _state(stored, key):
    entity = stored.entities.get(key)
    if entity is None or not entity.state_size:
        return {"balance": OPENING_BALANCE, "book": []}
    return json.loads(stored.payloads[entity.state_key])

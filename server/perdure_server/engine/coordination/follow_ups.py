"""Does the follow-ups of runs, and reviews admission queues. See `core/coordination/`.

What the current transaction has made due is taken from memory, so a call's end and the start of the next call of its
entity commit together. Whatever is left, because a row is locked or the budget is used up, stays due in the database,
where any server finds it.
"""

from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from functools import partial
from math import inf

from perdure_server.core.coordination import (
    admission,
    debounce,
    early_turns,
    entity_state,
    requests,
    successors,
    watches,
)
from perdure_server.core.coordination.store import NotYet
from perdure_server.core.costs import STAGE_COST
from perdure_server.core.decision import DecisionContext
from perdure_server.core.kinds.run_request import RunRequestKind
from perdure_server.core.model.admission import QueueKey
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.engine.coordination.store import Store
from perdure_server.engine.parts import Outcome, Part
from perdure_server.engine.transaction import Transaction
from perdure_server.store.queries import coordination

_RUNS_PER_TRANSACTION = _QUEUES_PER_TRANSACTION = 500


class FollowUpPart(Part):
    """A step of a follow-up that may become a large operation. Its rule checks that it still applies."""

    def __init__(
        self, run: Run, rule: Callable[[Run, Store, DecisionContext], None], cost: int, other_id: str = ""
    ) -> None:
        self.app, self.run_ids = run.app, [run.id] if other_id in ("", run.id) else [run.id, other_id]
        self._rule, self.expected_cost = rule, cost

    def cost(self, txn: Transaction) -> int:
        return self.expected_cost

    def decide(self, txn: Transaction) -> None:
        if run := txn.find(self.app, self.run_ids[0]):
            self._rule(run, Store(txn), txn.ctx)


class FollowUps:
    def __init__(self) -> None:
        # No follow-up or queue that this server knows of is due before this time.
        self.next_due = -inf
        # The runs whose follow-ups were interrupted for costing too much, and have not been dealt with since.
        self._too_costly: set[str] = set()

    def invalidate(self) -> None:
        self.next_due = -inf

    def note_overrun(self, part: FollowUpPart) -> None:
        """Have the next pass treat the part as a large operation from the start.

        The interrupted part can't become one at once. It may rest on what its own transaction did before the rollback,
        such as giving the run a slot.
        """
        self._too_costly.add(part.run_ids[0])

    def do(self, txn: Transaction, excluded: list[str], damaged: Container[str]) -> None:
        """Do what is due, except for the `excluded` runs, of which some are `damaged`."""
        if txn.ctx.now >= self.next_due:
            self._load_due(txn, excluded)
        if txn.ctx.changes.follow_ups or txn.queues.taken:
            _Pass(txn, excluded, damaged, self._too_costly).run()

    def note_commit(self, txn: Transaction) -> None:
        if self._too_costly:
            self._too_costly -= {run_id for part in txn.large_parts for run_id in part.run_ids}
            self._too_costly -= {run.id for run in txn.runs.values() if run.follow_up_at is None}

    def note_left(self, txn: Transaction) -> None:
        """Bring `next_due` forward to the earliest work that the transaction leaves. Call this after its writes."""
        times = [run.follow_up_at for run in txn.runs.values() if run.follow_up_at is not None]
        if any(each.queue.is_due for each in txn.queues.taken.values()):
            times.append(txn.ctx.now)
        self.next_due = min([self.next_due, *times])

    def _load_due(self, txn: Transaction, excluded: list[str]) -> None:
        now = txn.ctx.now
        keys = coordination.due_queues(txn.connection, _QUEUES_PER_TRANSACTION)
        txn.queues.take(keys)
        earliest = coordination.follow_ups(txn.connection, _RUNS_PER_TRANSACTION + 1, excluded)
        due = [run_id for due_at, run_id in earliest[:_RUNS_PER_TRANSACTION] if due_at <= now]
        txn.loader.load(due, skip_locked=True)

        self.next_due = earliest[len(due)][0] if len(due) < len(earliest) else inf
        if len(keys) == _QUEUES_PER_TRANSACTION or not txn.queues.locked.isdisjoint(keys):
            self.next_due = now
        for run_id in due:
            if (run := txn.runs.get(run_id)) is None:
                self.next_due = now
            elif run.follow_up_at is not None and run.follow_up_at <= now:
                txn.ctx.changes.follow_ups[run_id] = run


class _Pass:
    """The follow-ups of one transaction. They go in rounds, since one can make others due."""

    def __init__(
        self, txn: Transaction, excluded: list[str], damaged: Container[str], too_costly: set[str]
    ) -> None:
        self._txn, self._ctx = txn, txn.ctx
        self._too_costly = too_costly
        self._store = Store(txn, set(excluded), txn.ctx.changes.cost + txn.bounds.transaction, damaged)
        self._stuck_queues: set[QueueKey] = set()

    def run(self) -> None:
        changes = self._ctx.changes
        if self._txn.early_turns:
            self._store.read_runs(self._txn.early_turns)
        with suppress(NotYet):
            self._review_queues()
            while changes.follow_ups:
                runs, changes.follow_ups = list(changes.follow_ups.values()), {}
                self._txn.runs.update((run.id, run) for run in runs)
                self._read_ahead(runs)
                for run in runs:
                    self._store.check_budget()
                    with suppress(NotYet):
                        self._follow_up(run)
                self._review_queues()

    def _read_ahead(self, runs: Sequence[Run]) -> None:
        """Lock with a few queries the rows that the follow-ups would otherwise lock one by one."""
        self._txn.queues.take(
            (run.app, name)
            for run in runs
            if run.admission is not None
            for name in admission.queues_to_update(run, run.admission, self._ctx)
        )
        self._store.read_entities(
            entity_state.key_of(run)
            for run in runs
            if run.entity_call and run.is_waiting and run.has_key_slot
        )

    def _review_queues(self) -> None:
        due = {
            key: taken
            for key, taken in self._txn.queues.taken.items()
            if admission.is_due(taken.queue, self._ctx) and key not in self._stuck_queues
        }
        if due:
            self._store.read_first_waiting(list(due.values()))
        for key in due:
            try:
                admission.review(self._store.queue(*key), self._store, self._ctx)
            except NotYet:
                self._stuck_queues.add(key)

    def _follow_up(self, run: Run) -> None:
        ctx, store = self._ctx, self._store
        if store.run(run.app, run.id) is None or run.follow_up_at is None:
            return
        if run.admission is not None:
            self._update_admission(run)
        if run.is_watched and (run.unrelayed_calls or run.status.is_terminal):
            watches.relay(run, store, ctx)
        for stage in requests.due(run) if run.due_requests else ():
            store.check_budget()
            self._follow_up_request(run, stage)

        # A step above may have given the run more to do, such as by ending it.
        if run.id not in ctx.changes.follow_ups:
            is_early = run.is_waiting and run.is_delayed(ctx.now)
            run.follow_up_at = run.starts_at if is_early else None
            ctx.touch(run)
        self._txn.has_followed_up = True

    def _update_admission(self, run: Run) -> None:
        record = run.admission
        assert record is not None
        if record.is_replaced:
            self._decide(FollowUpPart(run, admission.cancel_if_replaced, run.open_count * STAGE_COST))
        if run.status.is_terminal and run.window is not None:
            self._decide(FollowUpPart(run, debounce.close, run.window.json_size))
        if record.needs_successor:
            self._decide(FollowUpPart(run, successors.start, run.size))

        admission.update(run, record, self._store, self._ctx)
        if admission.may_begin(run, self._ctx):
            window_size = run.window.json_size if run.window else 0
            self._decide(FollowUpPart(run, admission.begin, run.open_count * STAGE_COST + window_size))
            if early := self._txn.early_turns.pop(run.id, None):
                early_turns.apply(run, early, self._store, self._ctx)
                self._txn.quick_calls[early.queue_key] += early_turns.has_ended_at_once(run)

    def _follow_up_request(self, run: Run, stage: Stage) -> None:
        """Send or withdraw a step's request. The part names what else it changes, for a large operation to reserve."""
        kind, store = RunRequestKind.of(stage), self._store
        cost, other_id = (
            STAGE_COST + stage.input_size + kind.start_cost,
            kind.target_id or stage.definition().run_request.cancel.run_id,
        )
        queue_key = None
        if other_id and (target := store.run(run.app, other_id)):
            cost += target.open_count * STAGE_COST
        elif kind.start_queue is not None and cost > self._txn.bounds.part:
            queue_key = (run.app, kind.start_queue)
            other_id = store.queue(*queue_key).holder or ""
            if holder := store.run(run.app, other_id):
                admission.require_followed_up(holder)

        part = FollowUpPart(run, partial(_follow_up_at, stage.position), cost, other_id)
        part.queue_key = queue_key
        self._decide(part)

    def _decide(self, part: FollowUpPart) -> None:
        if part.run_ids[0] in self._too_costly:
            part.expected_cost = self._txn.bounds.overrun
        if self._txn.decide(part) is not Outcome.DECIDED:
            raise NotYet


def _follow_up_at(position: int, run: Run, store: Store, ctx: DecisionContext) -> None:
    requests.follow_up(run, position, store, ctx)

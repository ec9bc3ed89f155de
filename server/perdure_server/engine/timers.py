"""Fires the timers of stages, such as lease expiries, retry delays and sleeps.

Each stage has at most one timer, stored in its `due_at` column, which has a database index. So timers survive a restart
and cost no memory. The engine remembers only the time of the earliest timer.
"""

from math import inf

from perdure_server.core.runs import timers
from perdure_server.engine.parts import Outcome, Part
from perdure_server.engine.transaction import Transaction
from perdure_server.store.queries import work_reads

_TIMERS_PER_TRANSACTION = 500


class _Timer(Part):
    def __init__(self, run_id: str, position: int) -> None:
        self.run_ids = [run_id]
        self.position = position

    def decide(self, txn: Transaction) -> None:
        if (run := txn.runs.get(self.run_ids[0])) and (stage := run.stages.get(self.position)):
            timers.wake(run, stage, txn.ctx)


class Timers:
    def __init__(self) -> None:
        # No timer that this server knows of is due before this time. A value that is too early only costs one query.
        self.next_due = -inf

    def invalidate(self) -> None:
        self.next_due = -inf

    def fire(self, txn: Transaction, excluded: list[str]) -> None:
        """Fire the timers that are due, except those of the `excluded` runs. Timers of locked runs stay due."""
        now = txn.ctx.now
        if now < self.next_due:
            return

        earliest = work_reads.timers(txn.connection, _TIMERS_PER_TRANSACTION + 1, excluded)
        due = [timer for timer in earliest[:_TIMERS_PER_TRANSACTION] if timer[0] <= now]
        self.next_due = earliest[len(due)][0] if len(due) < len(earliest) else inf

        txn.loader.load((run_id for _, run_id, _ in due), skip_locked=True)
        for due_at, run_id, position in due:
            run = txn.runs.get(run_id)
            if run is None or txn.decide(_Timer(run_id, position)) is not Outcome.DECIDED:
                self.next_due = min(self.next_due, due_at)
            elif stage := run.stages.get(position):
                self.next_due = min(self.next_due, stage.due_at or inf)

    def note_set(self, txn: Transaction) -> None:
        """Bring `next_due` forward to the earliest timer that the transaction sets."""
        set_times = [stage.due_at for stage in txn.ctx.changes.stages if stage.due_at is not None]
        self.next_due = min([self.next_due, *set_times])

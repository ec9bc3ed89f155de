"""The work that the commit loop does without a command: timers, schedules, follow-ups, dispatch and cleanup.

This work shares the transaction of the commands before it. So a stage that a result makes ready can be leased in the
same commit.
"""

from collections.abc import Container, Sequence
from math import inf

from perdure_server.core.model.route import is_plain
from perdure_server.engine.cluster.notifications import RemoteChanges
from perdure_server.engine.coordination import early_offers
from perdure_server.engine.coordination.follow_ups import FollowUps
from perdure_server.engine.dispatch.dispatcher import Dispatcher
from perdure_server.engine.dispatch.task_requests import Queue, TaskRequest
from perdure_server.engine.policies.enforcement import PolicyEnforcer
from perdure_server.engine.schedules.scheduler import Scheduler
from perdure_server.engine.timers import Timers
from perdure_server.engine.transaction import Transaction
from perdure_server.store.queries import cleanups


class BackgroundWork:
    """Runs each kind of background work in order, and remembers enough to know when none is due.

    What is remembered, such as the time of the next timer, only saves queries. After `invalidate`, everything is found
    again in the database.
    """

    def __init__(self) -> None:
        self._enforcer = PolicyEnforcer()
        self._timers = Timers()
        self._scheduler = Scheduler()
        self.follow_ups = FollowUps()
        self.dispatcher = Dispatcher(self._enforcer)
        self._needs_cleanup = True

    @property
    def next_due(self) -> float:
        if self.dispatcher.has_work or self._needs_cleanup:
            return -inf
        return min(
            self._timers.next_due,
            self._scheduler.next_due,
            self.follow_ups.next_due,
            self._enforcer.next_due,
        )

    def run(
        self,
        txn: Transaction,
        from_reports: Sequence[TaskRequest],
        excluded: list[str],
        damaged: Container[str],
    ) -> None:
        """Fire timers and schedules, follow up runs, update the limiters, and then lease stages.

        `from_reports` are the task requests that came with this batch's reports. `excluded` are the ids of runs to
        leave out, and `damaged` are those of them that can't be decrypted.
        """
        txn.reset_budget()
        self._timers.fire(txn, excluded)
        txn.reset_budget()
        self._scheduler.tick(txn)
        txn.reset_budget()
        self.follow_ups.do(txn, excluded, damaged)
        self._enforcer.begin(txn, with_due=True)
        txn.reset_budget()
        self.dispatcher.dispatch(txn, from_reports, excluded)
        if txn.quick_calls:
            early_offers.add(txn, excluded)

    def write(self, txn: Transaction, *, has_run: bool) -> None:
        """Write the transaction's changes, and remember the future work that they create.

        `has_run` says whether `run` was called for this transaction. Even if it was not, limiters must learn of
        ended attempts.
        """
        if not has_run:
            self._enforcer.begin(txn, with_due=False)
        self._enforcer.finish(txn)
        txn.write()
        self._timers.note_set(txn)
        self.follow_ups.note_left(txn)
        self._scheduler.note_changes(txn, ticked=has_run)
        self.dispatcher.note_ready(txn)

        changes = txn.ctx.changes
        self._needs_cleanup |= bool(
            changes.deleted_runs or changes.trims or changes.dropped_states or txn.has_marked_cleanups
        )
        if self._needs_cleanup and has_run:
            self._needs_cleanup = cleanups.clean(txn.connection, txn.bounds.transaction, txn.ctx.now)

    def note_commit(self, txn: Transaction) -> None:
        self._enforcer.note_commit(txn)
        self.follow_ups.note_commit(txn)

    def note_remote_changes(self, remote: RemoteChanges) -> None:
        """Remember the work that another server has announced."""
        self.dispatcher.note_backlog(remote.queues)
        for app, limiter, route in remote.limiters_with_capacity:
            self._enforcer.note_capacity(app, limiter, [route])
            if not is_plain(route):
                self.dispatcher.note_backlog([Queue(app, route)])

        self._timers.next_due = min(self._timers.next_due, remote.due)
        self._enforcer.note_due(remote.due)
        self.follow_ups.next_due = min(self.follow_ups.next_due, remote.due)
        if remote.schedules_changed:
            self._scheduler.invalidate()

    def note_new_timeline(self) -> None:
        """Stop trusting what was learnt of the database, because an outage or a failover may have lost commits."""
        self._enforcer.note_new_timeline()
        self.invalidate()

    def invalidate(self) -> None:
        """Make the next transaction query the database for every kind of work."""
        self._needs_cleanup = True
        self.dispatcher.invalidate()
        self._timers.invalidate()
        self.follow_ups.invalidate()
        self._scheduler.invalidate()
        self._enforcer.invalidate()

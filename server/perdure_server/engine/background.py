"""What the commit loop does unasked: it fires timers and schedules, grants leases, and cleans up."""

from collections.abc import Sequence
from math import inf

from perdure_server.engine.cluster.notifications import News
from perdure_server.engine.dispatch.dispatcher import Dispatcher
from perdure_server.engine.dispatch.task_requests import TaskRequest
from perdure_server.engine.policies.admission import Admission
from perdure_server.engine.schedules.scheduler import Scheduler
from perdure_server.engine.timers import Timers
from perdure_server.engine.transaction import Transaction
from perdure_server.store.queries import cleanups


class Agenda:
    """It remembers just enough of the database to know when there is nothing to do."""

    def __init__(self) -> None:
        self._admission = Admission()
        self._timers = Timers()
        self._scheduler = Scheduler()
        self.dispatcher = Dispatcher(self._admission)
        self._needs_cleaning = True

    @property
    def next_due(self) -> float:
        if self.dispatcher.has_work or self._needs_cleaning:
            return -inf
        return min(self._timers.next_due, self._scheduler.next_due, self._admission.next_due)

    def work(self, txn: Transaction, passing: Sequence[TaskRequest], excluded: list[str]) -> None:
        txn.renew_room()
        self._timers.fire(txn, excluded)
        txn.renew_room()
        self._scheduler.tick(txn)
        self._admission.begin(txn, with_due=True)
        txn.renew_room()
        self.dispatcher.dispatch(txn, passing, excluded)

    def write(self, txn: Transaction, *, has_worked: bool) -> None:
        if not has_worked:
            self._admission.begin(txn, with_due=False)
        self._admission.finish(txn)
        txn.write()
        self._timers.note_set(txn)
        self._scheduler.note_changes(txn, ticked=has_worked)
        self.dispatcher.note_ready(txn)

        changes = txn.ctx.changes
        self._needs_cleaning |= bool(changes.deleted_runs or changes.trims)
        if self._needs_cleaning and has_worked:
            self._needs_cleaning = cleanups.clean(txn.connection, txn.bounds.transaction, txn.ctx.now)

    def note_commit(self, txn: Transaction) -> None:
        self._admission.note_commit(txn)

    def hear(self, news: News) -> None:
        self.dispatcher.note_backlog(news.queues)
        for app, limiter, handler in news.ajar:
            self._admission.note_ajar(app, limiter, [handler])

        self._timers.next_due = min(self._timers.next_due, news.due)
        self._admission.note_due(news.due)
        if news.about_schedules:
            self._scheduler.forget()

    def distrust(self) -> None:
        """The database may have gone back."""
        self._admission.distrust()
        self.forget()

    def forget(self) -> None:
        """Trust nothing that is remembered of the database."""
        self._needs_cleaning = True
        self.dispatcher.forget()
        self._timers.forget()
        self._scheduler.forget()
        self._admission.forget()

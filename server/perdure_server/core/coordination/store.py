"""What the rules of coordination read beyond their own run. The engine supplies it."""

from collections.abc import Collection, Iterator
from typing import NamedTuple, Protocol

from perdure.v1.run_pb2 import Error
from perdure_server.core.changes import Watch
from perdure_server.core.model.admission import AdmissionQueue
from perdure_server.core.model.entity import Entity, EntityKey
from perdure_server.core.model.run import Run
from perdure_server.core.model.unread_signals import CallState
from perdure_server.core.payloads import PayloadKey


class NotYet(Exception):
    """The decision needs something that is locked, or that a follow-up has yet to update. The engine tries again."""


class EarlierStart(NamedTuple):
    """A start that had an idempotency key, and the run that it created or used."""

    app: str
    idempotency_key: str
    run_id: str
    fingerprint: str


class CoordinationStore(Protocol):
    """Every read includes this transaction's changes. What `run` and `queue` return is locked, and may be changed."""

    def run(self, app: str, run_id: str) -> Run | None:
        """Return None if there is no such run. An ended run comes without its stages. This may raise `NotYet`."""

    def with_stages(self, run: Run) -> Run: ...

    def failure(self, run: Run) -> tuple[str, Error]:
        """Return the name and the whole error of the stage that failed the run."""

    def payload(self, key: PayloadKey) -> str: ...

    def queue(self, app: str, name: str) -> AdmissionQueue:
        """Return the queue, which is empty if it has no row. This may raise `NotYet`."""

    def first_waiting(self, queue: AdmissionQueue, after_ticket: int = 0) -> Run | None:
        """Return the waiting run with the lowest ticket above this one. This may raise `NotYet`.

        In a limit's queue, damaged runs are passed over. In a key's queue they are not, since its order is a promise.
        """

    def note_queued(self, run: Run) -> None:
        """Record that the run has joined a queue, so that `first_waiting` finds it."""

    def entity(self, key: EntityKey) -> Entity | None: ...

    def earlier_start(self, app: str, idempotency_key: str) -> EarlierStart | None: ...

    def note_start(self, start: EarlierStart, *, created_run: bool) -> None: ...

    def signal_with_id(self, run: Run, name: str, signal_id: str) -> int | None:
        """Return the number of the run's signal with this name and id."""

    def note_signal(self, run: Run, name: str, signal_id: str) -> None:
        """Record the name and the id of the run's latest signal."""

    def call_state(self, run_id: str, number: int) -> CallState | None:
        """Return None if the signal with this number is not a call."""

    def watches(self, target: Run, numbers: Collection[int] | None) -> Iterator[Watch]:
        """Yield the watches of these calls, or all the run's watches. This raises `NotYet` after a full page."""

    def check_budget(self) -> None:
        """Raise `NotYet` if follow-ups have done all the work that one transaction has room for."""


def existing_run(store: CoordinationStore, app: str, run_id: str | None) -> Run:
    """Return a run that a queue refers to. No run is deleted before it has left its queues."""
    run = store.run(app, run_id or "")
    assert run is not None, f"an admission queue refers to run {run_id}, which is missing"
    return run

"""Parts: the units of work that the commit loop decides atomically.

A command can be too large for one transaction, such as a report with a thousand results. So each command consists of
one or more parts, which may be committed in different transactions. Timers and schedules use parts too.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence, Sized
from enum import IntEnum, auto
from typing import TYPE_CHECKING

from perdure._shared.errors import DataLoss, PerdureError
from perdure_server.core.costs import STAGE_COST
from perdure_server.core.model.admission import AdmissionQueue

if TYPE_CHECKING:
    from perdure_server.engine.transaction import Transaction


class Outcome(IntEnum):
    """What a transaction did with a part."""

    DECIDED = auto()
    # The transaction's budget was used up. The next transaction may decide the part.
    POSTPONED = auto()
    # Another server has locked the part's run, a large operation is changing its run or schedule, the part is itself
    # a large operation, or it has raised `NotYet`.
    BLOCKED = auto()


class Part:
    """An atomic change: a command, one result in a report, a timer or a schedule's tick.

    A transaction can be rolled back and tried again, so `decide` must be safe to call more than once.
    """

    app = ""
    # Identifies the caller by API key and connection, or is None for the server's own work. The queues serve callers
    # round-robin, so that one caller cannot starve the others.
    fairness_key: Hashable = None
    # The runs, the schedule and the admission queue that must be loaded and locked before `decide` is called.
    run_ids: Sequence[str] = ()
    schedule_key: tuple[str, str] | None = None
    queue_key: tuple[str, str] | None = None
    # A second queue that the part is likely to use, which is locked along with the first to save a query.
    second_queue_key: tuple[str, str] | None = None
    # If these are set, the receipt with this id and the run with this key are read before `decide` is called.
    request_id = ""
    idempotency_key = ""

    # The value of `Transaction.timeline` when the part was committed, or None if it has not been committed. If that
    # value has changed since, the database may have lost the commit.
    committed_in: str | None = None
    # True while a large operation is queued or running for the part. Ordinary transactions then leave it alone.
    is_large_operation = False
    # How many times a large operation decided the part and then could not commit, because its inputs had changed.
    tries = 0
    # The error with which the part's large operation ended, if any.
    refusal: PerdureError | None = None
    # True if the caller has cancelled the call or disconnected.
    is_abandoned = False

    def choose_runs(self, queue: AdmissionQueue) -> None:
        """Set `run_ids`, for a part that learns from its admission queue which run it needs."""

    def cost(self, txn: Transaction) -> int:
        """Return the expected cost of `decide`.

        A part that writes to the connection directly must return 0. A high cost would make it a large operation, which
        is decided on a read-only database snapshot.
        """
        return 0

    def decide(self, txn: Transaction) -> None:
        """Make the part's changes, or raise a `PerdureError` before changing anything.

        This method and `cost` may also raise `NotYet`, which blocks the part.
        """

    def handle_damaged_run(self, txn: Transaction, run_id: str) -> None:
        """Refuse the part, since one of its runs can't be decrypted. A part that can do without the run may return."""
        if not self.can_be_skipped():
            raise DataLoss(txn.loader.damaged[run_id])

    def may_be_lost(self, txn: Transaction) -> bool:
        """Whether the part was committed before an outage or a failover, which may have lost that commit."""
        return self.committed_in not in (None, txn.timeline)

    def can_be_skipped(self) -> bool:
        """Whether the part may count as done, without being decided, when its run is locked."""
        return False


def cost_of_stages(definitions: Sized) -> int:
    """Return the cost of creating these stages, not counting the bytes of their definitions."""
    return len(definitions) * STAGE_COST

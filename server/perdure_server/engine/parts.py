"""The unit in which the commit loop decides."""

from __future__ import annotations

from collections.abc import Hashable, Sequence, Sized
from enum import Enum, auto
from typing import TYPE_CHECKING

from perdure._shared.errors import PerdureError
from perdure_server.core.costs import STAGE_COST

if TYPE_CHECKING:
    from perdure_server.engine.transaction import Transaction


class Outcome(Enum):
    """What a step did with a part."""

    DECIDED = auto()
    # The step had no room for it. The next one may.
    POSTPONED = auto()
    # Another server or a large operation has what it needs, or the part is itself a large operation.
    BLOCKED = auto()


class Part:
    """A command, one of the results in a report, a timer or a schedule's tick. It is made whole or not at all.

    A step may fail and be tried again, so `decide` must be safe to call anew.
    """

    app = ""
    # Whose it is: a key and a connection, or None for the server's own. Flows take turns.
    flow: Hashable = None
    # The runs to load and the schedule to lock before `decide`.
    run_ids: Sequence[str] = ()
    schedule_key: tuple[str, str] | None = None
    request_id = ""
    idempotency_key = ""

    # The `Transaction.timeline` in which it was committed, if it was.
    committed_in: str | None = None
    # It has been handed to a large operation, which may end with a refusal.
    is_large_operation = False
    # How often it was decided in a large operation that could then not be committed.
    tries = 0
    refusal: PerdureError | None = None
    # Its caller has gone.
    is_abandoned = False

    def cost(self, txn: Transaction) -> int:
        """What `decide` is expected to cost. It is 0 for a part that writes to the connection itself."""
        return 0

    def decide(self, txn: Transaction) -> None:
        """Change the runs, or refuse with a `PerdureError` before changing anything."""

    def can_be_skipped(self) -> bool:
        """Whether it counts as done if its run can't be had."""
        return False


def cost_of_stages(definitions: Sized) -> int:
    """Beside their bytes."""
    return len(definitions) * STAGE_COST

"""What a decision is given (time, chance, settings), and where it writes down what it changed."""

from dataclasses import dataclass, field
from math import inf
from random import Random
from typing import TYPE_CHECKING

from perdure_server.core.changes import Changes, Copy
from perdure_server.core.costs import LINE_COST, STAGE_COST, CostLimitExceeded
from perdure_server.core.ids import Ids
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.payloads import Payload, PayloadKey

if TYPE_CHECKING:
    from perdure_server.core.policies.rules import Policies

# Only its edges make a stage larger, and those take far less in its row than in memory.
_LARGEST_ROW_COST = 512 * 1024


@dataclass(slots=True)
class DecisionContext:
    now: float
    random: Random
    ids: Ids
    lease_seconds: float
    # When this server started, or last regained its database.
    awake_since: float
    policies: "Policies"
    changes: Changes = field(default_factory=Changes)
    # The cost of the changes at which the present decision is broken off.
    max_cost: float = inf

    def spend(self, cost: int) -> None:
        self.changes.cost += cost
        if self.changes.cost > self.max_cost:
            raise CostLimitExceeded

    def touch(self, run: Run, stage: Stage | None = None) -> None:
        """Note that the run, and perhaps one of its stages, must be written."""
        changes = self.changes
        if run.id not in changes.runs:
            changes.runs[run.id] = run
            changes.cost += LINE_COST * (1 + len(run.labels))
        if stage is not None and stage not in changes.stages:
            changes.stages[stage] = run
            self.spend(STAGE_COST + min(stage.size, _LARGEST_ROW_COST))

    def copy(self, original: PayloadKey, key: PayloadKey, size: int) -> None:
        """Copy a payload as it is now."""
        if original in self.changes.payloads:
            self.store(key, self.changes.payloads[original])
        else:
            self.changes.copies[key] = self.changes.copies.get(original) or Copy(original, size)
            self.changes.payloads.pop(key, None)
            self.spend(size)

    def store_for_stage(self, run: Run, stage: Stage, kind: Payload, text: str) -> None:
        self.store((run.id, stage.position, kind.value), text)

    def store(self, key: PayloadKey, text: str) -> None:
        self.changes.copies.pop(key, None)
        self.changes.payloads[key] = text
        self.spend(len(text))

"""The context of a decision: the time, the randomness and the settings that it uses, and the changes it makes.

Everything that could differ between two calls comes in through this object. So the same run, request and context
always lead to the same changes, which lets tests and the simulator replay any decision.
"""

from dataclasses import dataclass, field
from math import inf
from random import Random
from typing import TYPE_CHECKING

from perdure_server.core.changes import Changes, Copy, EndedAttempt, Watch
from perdure_server.core.costs import LINE_COST, STAGE_COST, CostLimitExceeded
from perdure_server.core.ids import Ids
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.payloads import Payload, PayloadKey

if TYPE_CHECKING:
    from perdure_server.core.policies.rules import Policies

# The most that a stage's size in memory adds to the cost of writing it. Only a long list of dependencies can make a
# stage larger than this, and dependencies take far less space in a row than in memory.
_LARGEST_ROW_COST = 512 * 1024


@dataclass(slots=True)
class DecisionContext:
    # In seconds since the epoch. Time does not pass during a decision.
    now: float
    random: Random
    ids: Ids
    # How long a lease lasts unless it is renewed.
    lease_seconds: float
    # When this server started, or last regained its database. Workers may have been unable to reach it before then.
    awake_since: float
    policies: "Policies"
    changes: Changes = field(default_factory=Changes)
    # `spend` interrupts the decision once `changes.cost` exceeds this.
    max_cost: float = inf

    def spend(self, cost: int) -> None:
        """Add to the transaction's cost. Raise `CostLimitExceeded` if the total is over `max_cost`."""
        self.changes.cost += cost
        if self.changes.cost > self.max_cost:
            raise CostLimitExceeded

    def touch(self, run: Run, stage: Stage | None = None) -> None:
        """Mark the run as changed, and the stage too if one is given, so that their rows are written."""
        changes = self.changes
        if stage in changes.stages:
            return
        if run.id not in changes.runs:
            changes.runs[run.id] = run
            changes.cost += LINE_COST * (1 + len(run.labels))
        if stage is not None:
            changes.stages[stage] = run
            self.spend(STAGE_COST + min(stage.size, _LARGEST_ROW_COST))

    def follow_up(self, run: Run) -> None:
        """Have the engine follow the run up: in this transaction if it can, and otherwise as soon as possible."""
        run.follow_up_at = min(run.follow_up_at or inf, self.now)
        self.changes.follow_ups[run.id] = run
        self.touch(run)

    def set_watch(self, watch: Watch, *, exists: bool) -> None:
        self.changes.watches.setdefault(watch.target_id, {})[watch] = exists
        self.spend(LINE_COST)

    def end_attempt(self, run: Run, stage: Stage, attempt: EndedAttempt) -> None:
        """Store the record of an attempt, replacing any earlier record of it. The stage's row may be what holds it."""
        self.touch(run, stage)
        self.changes.attempts[attempt.run_id, attempt.position, attempt.number] = attempt
        self.changes.ended.append((run, stage, attempt))

    def copy(self, original: PayloadKey, key: PayloadKey, size: int) -> None:
        """Store under `key` a copy of the payload `original`, including this transaction's changes to it."""
        if original in self.changes.payloads:
            self.store(key, self.changes.payloads[original])
        else:
            self.changes.copies[key] = self.changes.copies.get(original) or Copy(original, size)
            self.changes.payloads.pop(key, None)
            self.spend(size)

    def store_for_stage(self, run: Run, stage: Stage, kind: Payload, text: str) -> None:
        """Store one of a stage's payloads, such as its input or its output. The stage's row may be what holds it."""
        self.touch(run, stage)
        self.store((run.id, stage.position, int(kind)), text)

    def store(self, key: PayloadKey, text: str) -> None:
        """Store a payload, replacing any earlier payload with the same key."""
        self.changes.copies.pop(key, None)
        self.changes.payloads[key] = text
        self.spend(len(text))

"""What a decision is given (time, chance, settings), and where it writes down what it changed."""

from dataclasses import dataclass, field
from enum import IntEnum
from math import inf
from random import Random
from typing import NamedTuple

from perdure._shared.enums import AttemptOutcome, StageStatus, TickOutcome
from perdure_server.core.model.run import Run, Stage
from perdure_server.core.model.unread_signals import Signal
from perdure_server.core.policies.rules import Policies


class Payload(IntEnum):
    INPUT = 1
    OUTPUT = 2
    PROGRESS = 3
    SIGNAL = 4
    # For a workflow: the context at its start, and the input that it had before it continued as new.
    CONTEXT = 5
    FIRST_INPUT = 6
    # The input with which it will continue as new, once its open steps have stopped.
    NEXT_INPUT = 7
    # A large context that workflows share, with the snapshot's number in place of a position.
    SNAPSHOT = 8
    # The whole error of a stage that keeps only a summary in memory.
    ERROR = 9


PayloadKey = tuple[str, int, int]
AttemptKey = tuple[str, int, int]

# Costs are in bytes of payload. A stage or a log line counts as the bytes that take as long to decide and write.
STAGE_COST, LINE_COST = 2048, 384
# Of going over a stage without changing it.
VISIT_COST = 256
# Only its edges make a stage larger, and those take far less in its row than in memory.
_LARGEST_ROW_COST = 512 * 1024


class Overrun(Exception):
    """A decision has cost more than it was allowed. It is half made, so its run in memory is of no more use."""


class Copy(NamedTuple):
    original: PayloadKey
    size: int


class Trim(NamedTuple):
    """Names the log lines that a workflow has outlived: its own up to an id, and those of its deleted steps."""

    run_id: str
    position: int
    from_position: int
    to_position: int
    before_id: str
    # What the lineages of its steps begin with.
    lineage: str


@dataclass(slots=True)
class EndedAttempt:
    run_id: str
    position: int
    number: int
    worker_id: str
    ready_at: float
    started_at: float
    ended_at: float
    outcome: AttemptOutcome
    error: bytes | None = None
    # If its worker reported it: enough to give the same result the same answer again.
    result_digest: str | None = None
    complaint: str | None = None
    # The end of its execution id.
    tag: str | None = None


@dataclass(slots=True)
class LogLine:
    id: str
    app: str
    time: float
    level: int
    message: str
    labels: dict[str, str]
    # Empty, and zeros, for a line that belongs to no run.
    run_id: str = ""
    position: int = 0
    attempt: int = 0
    # Says which workflows its stage is under, even after the stage is deleted. See `Run.lineage`.
    lineage: str = ""


@dataclass(slots=True)
class Changes:
    """All that one transaction has to write."""

    runs: dict[str, Run] = field(default_factory=dict)
    stages: dict[Stage, Run] = field(default_factory=dict)
    new_stages: set[Stage] = field(default_factory=set)
    payloads: dict[PayloadKey, str] = field(default_factory=dict)
    # Payloads that are to be copies of ones stored before this transaction, which the core never reads.
    copies: dict[PayloadKey, Copy] = field(default_factory=dict)
    signals: dict[tuple[str, int], Signal] = field(default_factory=dict)
    attempts: dict[AttemptKey, EndedAttempt] = field(default_factory=dict)
    context_keys: set[tuple[str, str]] = field(default_factory=set)
    # Each is a run's id and the JSON of a secret.
    masks: set[tuple[str, str]] = field(default_factory=set)
    # Each is a new run's id, and the id of the run whose secrets it may have been given.
    inherited_masks: list[tuple[str, str]] = field(default_factory=list)
    logs: list[LogLine] = field(default_factory=list)
    # By run id, and position or number: the bytes of the payloads that go with each.
    dropped_stages: dict[tuple[str, int], int] = field(default_factory=dict)
    dropped_signals: dict[tuple[str, int], int] = field(default_factory=dict)
    dropped_snapshots: dict[tuple[str, int], int] = field(default_factory=dict)
    trims: dict[tuple[str, int], Trim] = field(default_factory=dict)
    # Each stands for its stage's attempts up to that number.
    dropped_attempts: list[AttemptKey] = field(default_factory=list)
    deleted_runs: dict[str, Run] = field(default_factory=dict)
    cost: int = 0

    # The rest is not written, but told to limiters and metrics. First, the attempts with their stages.
    ended: list[tuple[Run, Stage, EndedAttempt]] = field(default_factory=list)
    # Attempts that had ended earlier, and whose handlers have now stopped: the application, attempt name and limiters.
    stopped: list[tuple[str, str, list[str]]] = field(default_factory=list)
    # The waits that have ended, with their application and length, and by how much each timer was late.
    waits: list[tuple[str, StageStatus, float]] = field(default_factory=list)
    lateness: list[float] = field(default_factory=list)
    # The ticks that were recorded, each with its application and schedule.
    ticks: list[tuple[str, str, TickOutcome]] = field(default_factory=list)


class Ids:
    """Makes ids that sort in the order of their making, which keeps index writes together."""

    def __init__(self, random: Random) -> None:
        self._random = random
        self._last_micros = 0

    @staticmethod
    def first_at(time: float) -> str:
        """It sorts before every id that was made from then on."""
        return f"{round(time * 1e6):014x}"

    def make(self, now: float) -> str:
        self._last_micros = max(self._last_micros + 1, round(now * 1e6))
        return f"{self._last_micros:014x}{self._random.getrandbits(48):012x}"


@dataclass(slots=True)
class DecisionContext:
    now: float
    random: Random
    ids: Ids
    lease_seconds: float
    # When this server started, or last regained its database.
    awake_since: float
    policies: Policies = field(default_factory=Policies)
    changes: Changes = field(default_factory=Changes)
    # The cost of the changes at which the present decision is broken off.
    most_cost: float = inf

    def spend(self, cost: int) -> None:
        self.changes.cost += cost
        if self.changes.cost > self.most_cost:
            raise Overrun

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

    def keep(self, run: Run, stage: Stage, kind: Payload, text: str) -> None:
        self.store((run.id, stage.position, kind.value), text)

    def store(self, key: PayloadKey, text: str) -> None:
        self.changes.copies.pop(key, None)
        self.changes.payloads[key] = text
        self.spend(len(text))

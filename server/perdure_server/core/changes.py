"""The write set: everything that the decisions of one transaction have changed."""

from dataclasses import dataclass, field
from typing import NamedTuple

from perdure._shared.enums import AttemptOutcome, StageStatus, TickOutcome
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.model.unread_signals import Signal
from perdure_server.core.payloads import PayloadKey

AttemptKey = tuple[str, int, int]


class Copy(NamedTuple):
    original: PayloadKey
    size: int


class LogTrim(NamedTuple):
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
    trims: dict[tuple[str, int], LogTrim] = field(default_factory=dict)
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

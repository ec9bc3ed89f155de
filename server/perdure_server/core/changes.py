"""The write set: everything that the decisions of one transaction have changed.

The core changes runs in memory and records here what it has changed. The engine then writes all of it in one
database transaction, so a crash keeps either all of a decision's effects or none.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from perdure._shared.enums import AttemptOutcome, DeliveryOutcome, StageStatus, TickOutcome
from perdure_server.core.model.entity import Entity, EntityKey
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.model.unread_signals import Signal
from perdure_server.core.payloads import PayloadKey

# A run's id, a stage's position and an attempt's number.
AttemptKey = tuple[str, int, int]


class Transfer(Enum):
    """Whether an `Inheritance` is between two runs, or between a run and an entity's state."""

    BETWEEN_RUNS = auto()
    # The heir is an entity's state, which `Inheritance.given` has replaced.
    TO_STATE = auto()
    # The source is an entity's state.
    FROM_STATE = auto()


class Inheritance(NamedTuple):
    """The heir got a payload from the source, and so masks the source's secrets too.

    Each is the id of a run, or an entity's `state_id`.
    """

    heir: str
    source: str
    # All that the heir got, as texts or keys of payloads, if it is known. A long-lived heir has any number of sources,
    # so it keeps only the secrets that occur there.
    given: tuple[str | PayloadKey, ...] = ()
    transfer: Transfer = Transfer.BETWEEN_RUNS


class Copy(NamedTuple):
    """The source of a payload that is to be copied in the database, and its size in bytes."""

    original: PayloadKey
    size: int


class LogTrim(NamedTuple):
    """The log lines to delete for a workflow that has continued as new many times.

    They are the lines of the workflow's own stage, at `position`, whose ids are below `before_id`, and the lines of
    its deleted steps between `from_position` and `to_position`.
    """

    run_id: str
    position: int
    from_position: int
    to_position: int
    before_id: str
    # The prefix of `LogLine.lineage` that marks the lines of this workflow's steps.
    lineage: str


class Watch(NamedTuple):
    """A step that waits for another run, the target. See `coordination/watches.py`."""

    target_id: str
    # The number of the target's call whose answer the step waits for, or 0 if it waits for the target's end.
    number: int
    run_id: str
    position: int


class Chunk(NamedTuple):
    """A value in one of a run's streams, or a reset. See `runs/streams.py`."""

    run_id: str
    # The stream's name, or `RESETS`.
    stream: str
    offset: int
    # The name of the stage that emitted it.
    stage: str
    time: float
    # For a reset, this is the offset from which the stage's earlier chunks are void.
    json: str


# A reset applies to all of a run's streams, and is stored under this name, which no stream can have.
RESETS = ""


@dataclass(slots=True)
class EndedAttempt:
    """The stored record of an attempt that has ended."""

    run_id: str
    position: int
    number: int
    worker_id: str
    ready_at: float
    started_at: float
    ended_at: float
    outcome: AttemptOutcome
    error: bytes | None = None
    # Set if a worker's result ended the attempt, so that a resent copy of that result gets the same answer.
    # `complaint` is the validation error, if the result was invalid.
    result_digest: str | None = None
    complaint: str | None = None
    # The last part of the attempt's execution id.
    tag: str | None = None

    @property
    def was_reported(self) -> bool:
        """Whether the attempt's own worker ended it, and so need not be told. A local step has no digest."""
        return self.result_digest is not None or self.outcome is AttemptOutcome.SUCCEEDED


@dataclass(slots=True)
class LogLine:
    id: str
    app: str
    time: float
    level: int
    message: str
    labels: dict[str, str]
    # These three keep their defaults for a line that belongs to no run.
    run_id: str = ""
    position: int = 0
    attempt: int = 0
    # The positions of the workflows that contain the line's stage, such as `0.17.`. They are stored with the line
    # because `continue_as_new` deletes the stage. See `Run.lineage`.
    lineage: str = ""


@dataclass(slots=True)
class Changes:
    """Everything that one transaction has to write."""

    runs: dict[str, Run] = field(default_factory=dict)
    # The changed stages, each with its run. `new_stages` are the changed stages that have no row yet.
    stages: dict[Stage, Run] = field(default_factory=dict)
    new_stages: set[Stage] = field(default_factory=set)
    payloads: dict[PayloadKey, str] = field(default_factory=dict)
    # Payloads to copy from rows of earlier transactions. The core asks for a copy because it cannot read payloads.
    copies: dict[PayloadKey, Copy] = field(default_factory=dict)
    # By run id and signal number.
    signals: dict[tuple[str, int], Signal] = field(default_factory=dict)
    attempts: dict[AttemptKey, EndedAttempt] = field(default_factory=dict)
    # The context entries that were written or deleted, each as a run's id and a key.
    context_keys: set[tuple[str, str]] = field(default_factory=set)
    # The secrets that views must mask, each as a run's id and the secret's JSON.
    masks: set[tuple[str, str]] = field(default_factory=set)
    inherited_masks: list[Inheritance] = field(default_factory=list)
    logs: list[LogLine] = field(default_factory=list)
    # By run id, in order of offset.
    chunks: dict[str, list[Chunk]] = field(default_factory=dict)
    entities: dict[EntityKey, Entity] = field(default_factory=dict)
    # By the target's id: each watch that was added (True) or dropped (False).
    watches: dict[str, dict[Watch, bool]] = field(default_factory=dict)
    # The rows to delete, by run id and position or number. Each value is the size in bytes of the row's payloads.
    dropped_stages: dict[tuple[str, int], int] = field(default_factory=dict)
    dropped_signals: dict[tuple[str, int], int] = field(default_factory=dict)
    dropped_snapshots: dict[tuple[str, int], int] = field(default_factory=dict)
    dropped_segments: dict[tuple[str, int], int] = field(default_factory=dict)
    dropped_new_states: dict[tuple[str, int], int] = field(default_factory=dict)
    # The `state_id` of each entity that was deleted.
    dropped_states: list[str] = field(default_factory=list)
    # The old log lines to delete for workflows that have continued as new, by run id and the workflow's position.
    trims: dict[tuple[str, int], LogTrim] = field(default_factory=dict)
    # The old attempt records to delete. Each key stands for all of its stage's attempts up to that number.
    dropped_attempts: list[AttemptKey] = field(default_factory=list)
    deleted_runs: dict[str, Run] = field(default_factory=dict)
    # The work that the transaction has taken on so far. See `costs.py`.
    cost: int = 0

    # The remaining fields are not written. The engine passes them to follow-ups, waiters, limiters and metrics.

    # The runs whose follow-ups became due in this transaction, and have yet to be tried.
    follow_ups: dict[str, Run] = field(default_factory=dict)
    # The calls that were answered, each as its run's id and its number.
    answered: list[tuple[str, int]] = field(default_factory=list)

    # The attempts that have ended, each with its run and stage.
    ended: list[tuple[Run, Stage, EndedAttempt]] = field(default_factory=list)
    # The local steps that were reported while they were still running, each with its run.
    begun_locally: list[tuple[Run, Stage]] = field(default_factory=list)
    # The attempts whose handlers have stopped after the server had ended them. Each is an application, an attempt
    # name, and the limiters whose slots are now free.
    stopped: list[tuple[str, str, list[str]]] = field(default_factory=list)
    # The waits for a signal or an approval that have ended: the application, the status and the seconds waited.
    waits: list[tuple[str, StageStatus, float]] = field(default_factory=list)
    # For each timer that fired, how many seconds late it was.
    lateness: list[float] = field(default_factory=list)
    # The ticks that were recorded: the application, the schedule's name and the outcome.
    ticks: list[tuple[str, str, TickOutcome]] = field(default_factory=list)
    # The requests to webhooks that were listed: the application, the webhook's name and the outcome.
    deliveries: list[tuple[str, str, DeliveryOutcome]] = field(default_factory=list)

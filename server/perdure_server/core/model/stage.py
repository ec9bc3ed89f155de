"""A stage of a run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from perdure._shared.enums import StageStatus
from perdure_server.core.model.lease import Lease
from perdure_server.core.model.workflow import Step, Workflow

# About what each of these takes in memory.
STAGE_BYTES, _WORKFLOW_BYTES, _EDGE_BYTES = 1024, 512, 48

RunQueueKey = tuple[str, int, str]


class StopReason(StrEnum):
    """Why a workflow's code is being cancelled. This decides what becomes of its stage once the code has ended."""

    CANCEL = "CANCEL"
    # It timed out, or reached a limit of its run. It fails with `Stage.stop_error`.
    FAIL = "FAIL"
    SKIP = "SKIP"
    RERUN = "RERUN"


@dataclass(slots=True, eq=False)
class Stage:
    # Fixed when the stage is added. Stages refer to each other by position.
    position: int
    name: str
    parent: int | None
    waits_for: Sequence[int]
    # Empty for a built-in wait.
    handler: str
    # The name that it waits for, if it waits for a signal.
    signal: str | None
    priority: int
    in_sequence: bool
    run_if_failed: bool
    continue_on_failure: bool
    # The serialized definition, less its input.
    spec: bytes
    # Set on spawned stages alone, to recognise the same spawn from a later attempt.
    fingerprint: str | None
    # It is under a workflow, so its failure is that workflow's to handle.
    in_workflow: bool
    created_at: float

    input_size: int
    status: StageStatus = StageStatus.PENDING
    # It has ended, and so has all that it waited for and all that it appended.
    settled: bool = False
    # It, or something it appended, ended in a way that satisfies no dependency.
    failing: bool = False
    # Something that it waits for is failing.
    follows_failure: bool = False
    # Set while it is in the workers' queue: it is READY, its run is not paused, and it is first in its line.
    queued_at: float | None = None
    # Since when it has been READY, in a run that is not paused, and the limiter at which a policy holds it.
    ready_at: float | None = None
    limiter: str = ""
    # Its one timer. The status says what happens then.
    due_at: float | None = None
    # When its sleep ends, or its wait or poll times out, whatever its status then.
    deadline: float | None = None
    # When its turn came: all that it waits for had ended.
    began_at: float | None = None
    ended_at: float | None = None
    # The run's version when the stage last ended, or was reset.
    outcome_changed_in: int = 0
    # A rerun of its appender took it out of the run.
    removed: bool = False
    # It has started as a workflow at some time, whether or not it has a history now.
    is_workflow: bool = False
    # Its idempotency key is made of `key` and `completions`, which counts the stages that it replaced too.
    key: str = ""
    completions: int = 0
    # How often it has been taken back, which keeps the keys of its new steps apart from those of its old ones.
    resets: int = 0
    # The first release made keys from the name and this. See `idempotency.py`.
    released_continuations: int = 0
    # How often it has continued as new, and whether it has just done so and awaits its next first turn.
    continuations: int = 0
    is_continuing: bool = False
    stop_reason: StopReason | None = None
    stop_error: bytes | None = None
    attempt_count: int = 0
    retry_count: int = 0
    # Each fetch of a poll has the retries to itself.
    retries_in_a_row: int = 0
    max_retries: int = 0
    poll_count: int = 0
    poll_started_at: float | None = None
    # The number of the signal that it took.
    signal_number: int | None = None
    approval_message: bytes | None = None
    decision: bytes | None = None
    # When it began to wait for a signal or a decision.
    waiting_since: float | None = None
    loss_count: int = 0
    error: bytes | None = None
    # If this is not 0, `error` is only a summary, and the whole error is a payload of this size.
    error_size: int = 0
    output_size: int = 0
    progress_size: int = 0
    # A step that was cancelled keeps its lease until its attempt has stopped.
    lease: Lease | None = None
    workflow: Workflow | None = None
    step: Step | None = None
    # Its run's next position and log id when it last trimmed its log, and the position that it trimmed up to.
    checkpoint: tuple[int, str] | None = None
    trimmed_to: int = 0

    # Derived from the above, and not stored.
    # What `measure` gave when its run's `stage_bytes` was last brought up to date.
    size: int = 0
    dependents: list[int] = field(default_factory=list)
    children: list[int] = field(default_factory=list)
    # How many of `waits_for` and of `children`, from the front, are known to be settled.
    settled_prerequisites: int = 0
    settled_children: int = 0
    # Whose outputs the present attempt reads.
    sources: list[int] | None = None
    # For a workflow: its history's index, and the steps that its cancellation may be waiting for.
    entries: list[int | None] | None = None
    entry_times: list[float] | None = None
    stopping_steps: list[int] | None = None
    # For a workflow, as a heap by arrival: the steps that have ended, and that have no entry yet.
    held_outcomes: list[tuple[float, int]] | None = None

    @property
    def spawned(self) -> bool:
        """It does not wait for its parent to end."""
        return self.fingerprint is not None or self.step is not None

    @property
    def is_live_workflow(self) -> bool:
        """It is an open workflow whose code has run, and so may have something to compensate for."""
        return (self.workflow is not None or self.is_continuing) and not self.status.is_terminal

    @property
    def run_queue_key(self) -> RunQueueKey:
        return (self.handler, self.priority, self.limiter)

    def measure(self) -> int:
        """The bytes that it takes in memory, beyond those that every stage takes."""
        size = len(self.spec) + _EDGE_BYTES * len(self.waits_for)
        if self.workflow is not None:
            size += _WORKFLOW_BYTES
        if self.error or self.approval_message or self.stop_error:
            size += sum(map(len, filter(None, (self.error, self.approval_message, self.stop_error))))
        return size + len(self.decision or b"")

    def forget_derived(self) -> None:
        self.sources = self.entries = self.entry_times = self.stopping_steps = self.held_outcomes = None

    def forget_edges(self) -> None:
        self.dependents, self.children = [], []
        self.settled_prerequisites = self.settled_children = 0
        self.forget_derived()

"""A stage: one node of a run's graph. It records the sizes of its payloads, but does not contain them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from perdure._shared.enums import StageStatus
from perdure.v1 import pipeline_pb2
from perdure.v1.workflow_pb2 import STEP_KIND_SLEEP
from perdure_server.core.model.kind import Kind
from perdure_server.core.model.lease import Lease
from perdure_server.core.model.workflow import CancelState, Step, Workflow

# About how many bytes of memory a stage takes, and how many more for a history and for each dependency.
STAGE_BYTES, _WORKFLOW_BYTES, _EDGE_BYTES = 1024, 512, 48

# What the stages in one of a run's queues have in common: a route, a priority and a limiter's name. See
# `graph/fair_queue.py`.
RunQueueKey = tuple[str, int, str]


class StopReason(StrEnum):
    """Why a workflow's code is being cancelled. This decides what becomes of its stage once the code has ended."""

    CANCEL = "CANCEL"
    # The workflow timed out, or reached a limit of its run. Its stage fails with `Stage.stop_error`.
    FAIL = "FAIL"
    SKIP = "SKIP"
    RERUN = "RERUN"


@dataclass(slots=True)
class Approval:
    """The question that a stage has put to a person, as UTF-8, and the serialized `Decision` once there is one."""

    message: bytes
    decision: bytes | None = None


@dataclass(slots=True, eq=False)
class Stage:
    # What the stage is. `position` is its number in its run, and is never used again. Stages refer to each other by
    # position.

    position: int
    name: str
    kind: Kind
    # The handler's name, or an empty string if the kind runs no handler.
    handler: str
    # The serialized definition, without its input.
    spec: bytes
    priority: int
    created_at: float
    input_size: int

    # The stage's place in the graph. `parent` is the position of the stage that appended or spawned it, or of the
    # workflow whose step it is.

    parent: int | None
    waits_for: Sequence[int]
    # Whether the definition has no `depends_on`, so that the stage waits for all earlier stages with the same parent.
    in_sequence: bool
    run_if_failed: bool
    continue_on_failure: bool
    # Whether the stage has a workflow among its ancestors. If so, its failure goes to that workflow's code, and does
    # not fail the run.
    in_workflow: bool
    # Only a spawned stage has this digest of its definition, by which a repeat of the spawn is recognised.
    fingerprint: str | None
    # Set only if the stage's parent is a workflow.
    step: Step | None = None
    # The queue that the definition names, if any.
    queue: str = ""

    # The stage's progress. Only `graph/transitions.py` changes `status`.

    status: StageStatus = StageStatus.PENDING
    # The stage has ended, and so have all the stages that it waited for and all the stages under it.
    settled: bool = False
    # The stage or one of its descendants failed without `continue_on_failure`, was cancelled, or is UPSTREAM_FAILED. A
    # step does not pass this flag on to its workflow.
    failing: bool = False
    # A stage that this stage waits for is `failing`. This stage then runs only if it has `run_if_failed`.
    follows_failure: bool = False
    # A retry or a rerun took the stage out of its run. Its row stays, so that the stage that replaces it can take over
    # its idempotency key.
    removed: bool = False
    # When the stage's dependencies had all ended, and when the stage itself ended.
    began_at: float | None = None
    ended_at: float | None = None
    # The run's version when the stage last ended or was reset. See `runs/staleness.py`.
    outcome_changed_in: int = 0
    output_size: int = 0
    progress_size: int = 0
    # A serialized `Error`. If `error_size` is not 0, this is a summary, and the ERROR payload has the whole.
    error: bytes | None = None
    error_size: int = 0

    # The stage's timer and waits. `due_at` is when its only timer fires. The status decides what happens then: see
    # `runs/timers.py`.

    due_at: float | None = None
    # When the stage's sleep ends, or its wait, poll or workflow times out. Unless the stage is RUNNING, `due_at` is no
    # later than this.
    deadline: float | None = None
    # When the stage began to wait for a signal or an approval.
    waiting_since: float | None = None
    approval: Approval | None = None
    # The last few serialized `Decision`s that a retry or a rerun has set aside, oldest first.
    earlier_decisions: Sequence[bytes] = ()

    # The stage's attempts. `ready_at` is when it became READY, and is set exactly while it is READY and its run is
    # neither paused nor waiting for its turn.

    ready_at: float | None = None
    # The stage's time in the queue that workers are served from, or None if it is not in that queue. A READY stage may
    # first have to wait behind other stages of its run. See `graph/fair_queue.py`.
    queued_at: float | None = None
    # While the stage is READY, the text of its `Route`.
    route: str = ""
    # The name of the limiter (a policy's concurrency limit, rate limit or breaker) that blocks the stage, if any.
    limiter: str = ""
    # How many leases the stage has had. Not even a rerun lowers this, so an attempt's number is never used twice.
    attempt_count: int = 0
    # An ended stage has a lease only if it is a cancelled step whose handler has yet to stop.
    lease: Lease | None = None

    # The offsets of the first of the stage's chunks that a rerun would withdraw, and of the first that another attempt
    # would. Each is 0 if there is no such chunk. See `runs/streams.py`.

    first_chunk: int = 0
    first_unsaved_chunk: int = 0

    # The main part of the stage's idempotency key. See `idempotency.py`.

    key: str = ""
    # How often the stage, and the removed stages that it replaced, have completed. This count is the last part of the
    # idempotency key.
    completions: int = 0
    # How often a retry or a rerun has reset or rewound the stage.
    resets: int = 0
    # For each time that a child workflow went back to its first input: how often it had continued as new by then.
    restarted_from: Sequence[int] = ()
    # For a stage that the first release stored: how often workflows in its run had continued as new, which was part of
    # its idempotency key.
    released_continuations: int = 0

    # A workflow's current history, and why the stage has been asked to stop.

    workflow: Workflow | None = None
    stop_reason: StopReason | None = None
    stop_error: bytes | None = None

    # The remaining fields are derived from the others, and are not stored.

    # The result of `measure` when the run's `stage_bytes` was last brought up to date.
    size: int = 0
    dependents: list[int] = field(default_factory=list)
    children: list[int] = field(default_factory=list)
    # How many stages at the front of `waits_for`, and of `children`, are known to be settled.
    settled_prerequisites: int = 0
    settled_children: int = 0
    # The positions of the stages whose outputs the current attempt reads.
    sources: list[int] | None = None

    @property
    def is_workflow(self) -> bool:
        return self.kind.is_workflow

    @property
    def spawned(self) -> bool:
        """Whether the stage may begin before its parent has ended, as a spawned stage or a step does."""
        return self.fingerprint is not None or self.step is not None

    @property
    def outlasts_stop(self) -> bool:
        """Whether a request to stop must not hide the stage's outcome, because it could not prevent its effects."""
        if self.workflow is not None:
            return self.workflow.cancel_state is CancelState.TOO_LATE
        return self.kind.outlasts_stop

    @property
    def is_ended_by_stop(self) -> bool:
        """Whether stopping the workflow cancels this step at once. A sleep stays, until the code cancels it itself."""
        assert self.step is not None
        return not (self.step.kind == STEP_KIND_SLEEP or self.step.is_protected or self.outlasts_stop)

    @property
    def may_have_local_step(self) -> bool:
        """Whether a worker may have begun a step of this open workflow that it has not reported."""
        if self.workflow is None or self.status.is_terminal:
            return False
        return self.workflow.lost_turn is not None or (
            self.lease is not None and self.lease.allows_local_steps
        )

    @property
    def run_queue_key(self) -> RunQueueKey:
        return (self.route, self.priority, self.limiter)

    def definition(self) -> pipeline_pb2.Stage:
        return pipeline_pb2.Stage.FromString(self.spec)

    def measure(self) -> int:
        """Return how many bytes of memory the stage takes beyond `STAGE_BYTES`."""
        size = len(self.spec) + _EDGE_BYTES * len(self.waits_for)
        if self.workflow is not None:
            size += _WORKFLOW_BYTES
        if self.approval is not None:
            size += len(self.approval.message) + len(self.approval.decision or b"")
        if self.earlier_decisions:
            size += sum(map(len, self.earlier_decisions))
        return size + len(self.error or b"") + len(self.stop_error or b"")

    def clear_caches(self) -> None:
        self.sources = None
        if self.workflow is not None:
            self.workflow.clear_caches()

    def clear_edges(self) -> None:
        """Drop all that was derived from the graph, before the run's indexes are built again."""
        self.dependents, self.children = [], []
        self.settled_prerequisites = self.settled_children = 0
        self.clear_caches()

"""A stage: one node of a run's graph. It holds the sizes of its payloads, and never the payloads themselves."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from perdure._shared.enums import StageStatus
from perdure.v1 import pipeline_pb2
from perdure_server.core.model.kind import Kind
from perdure_server.core.model.lease import Lease
from perdure_server.core.model.workflow import Step, Workflow

# About how many bytes of memory a stage takes, and how many more for a history and for each dependency.
STAGE_BYTES, _WORKFLOW_BYTES, _EDGE_BYTES = 1024, 512, 48

# A handler, a priority and a limiter. See `graph/fair_queue.py`.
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
    # What the stage is.

    # Its number in its run, which is never used again. Stages refer to each other by position.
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

    # Its place in the graph.

    # The stage that appended or spawned it, or the workflow whose step it is.
    parent: int | None
    waits_for: Sequence[int]
    # Its definition has no `depends_on`, so it waits for every earlier stage under the same parent.
    in_sequence: bool
    run_if_failed: bool
    continue_on_failure: bool
    # It has a workflow among its ancestors. Its failure goes to that workflow's code, and does not fail the run.
    in_workflow: bool
    # Only a spawned stage has this digest of its definition, by which a repeat of the spawn is recognised.
    fingerprint: str | None
    # Set if its parent is a workflow.
    step: Step | None = None

    # Its progress. Only `graph/transitions.py` changes `status`.

    status: StageStatus = StageStatus.PENDING
    # The stage has ended, and so have all the stages that it waited for and all the stages under it.
    settled: bool = False
    # The stage, or a stage that it appended, ended in a way that satisfies no dependency.
    failing: bool = False
    # A stage that it waits for is failing.
    follows_failure: bool = False
    # A rerun took the stage out of its run. Its row stays, so that a replacement can take over its key.
    removed: bool = False
    # When its dependencies had all ended, and when it ended itself.
    began_at: float | None = None
    ended_at: float | None = None
    # The run's version when the stage last ended or was reset. See `runs/staleness.py`.
    outcome_changed_in: int = 0
    output_size: int = 0
    progress_size: int = 0
    # A serialized `Error`. If `error_size` is not 0, this is a summary, and the ERROR payload has the whole.
    error: bytes | None = None
    error_size: int = 0

    # Its timer and its waits.

    # When its only timer fires. The status decides what happens then: see `runs/timers.py`.
    due_at: float | None = None
    # When its sleep ends, or its wait, poll or workflow times out. Unless it is RUNNING, `due_at` is no later.
    deadline: float | None = None
    # When it began to wait for a signal or a decision. Only metrics read this.
    waiting_since: float | None = None
    approval: Approval | None = None

    # Its attempts.

    # Set exactly while the stage is READY and its run is not paused.
    ready_at: float | None = None
    # Set while it is also first in its run's queue, which is when a worker can be given it.
    queued_at: float | None = None
    # The name of the limiter that is holding it back, if any.
    limiter: str = ""
    # It never goes down, not even in a rerun, so an attempt's number is never used twice.
    attempt_count: int = 0
    # An ended stage has a lease only if it is a cancelled step whose handler has yet to stop.
    lease: Lease | None = None

    # Its idempotency key. See `idempotency.py`.

    key: str = ""
    # How often the stage, and the stages that it replaced, have completed. It is part of the key.
    completions: int = 0
    # How often a retry or a rerun has taken it back. This keeps the keys of its new steps apart from the old.
    resets: int = 0
    # For a stage that the first release stored: the run's count of continuations, which was part of its key.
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
    def run_queue_key(self) -> RunQueueKey:
        return (self.handler, self.priority, self.limiter)

    def definition(self) -> pipeline_pb2.Stage:
        return pipeline_pb2.Stage.FromString(self.spec)

    def measure(self) -> int:
        """Return how many bytes of memory the stage takes beyond `STAGE_BYTES`."""
        size = len(self.spec) + _EDGE_BYTES * len(self.waits_for)
        if self.workflow is not None:
            size += _WORKFLOW_BYTES
        if self.approval is not None:
            size += len(self.approval.message) + len(self.approval.decision or b"")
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

"""A run and its stages as the rules see them: everything but the payloads."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from heapq import heappop, heappush
from math import inf
from operator import attrgetter

from perdure._shared.enums import RunStatus, StageStatus
from perdure._shared.errors import Conflict, NotFound
from perdure._shared.truncation import quoted
from perdure.v1 import pipeline_pb2
from perdure.v1.worker_service_pb2 import HandlerOffer
from perdure.v1.workflow_pb2 import STEP_KIND_SLEEP
from perdure_server.core.model.idempotency import Keys
from perdure_server.core.model.unread_signals import Unread

# In place of an entry's number: the matter is settled, or under way, but the history holds no entry for it.
NO_ENTRY = 0
_WORKFLOWS_NOTED = 8
_LINEAGE_DEPTH = 16
# About what each of these takes in memory.
STAGE_BYTES, _WORKFLOW_BYTES, _EDGE_BYTES, _SIGNAL_BYTES = 1024, 512, 48, 512

RunQueueKey = tuple[str, int, str]


class StopReason(StrEnum):
    """Why a workflow's code is being cancelled. This decides what becomes of its stage once the code has ended."""

    CANCEL = "CANCEL"
    # It timed out, or reached a limit of its run. It fails with `Stage.stop_error`.
    FAIL = "FAIL"
    SKIP = "SKIP"
    RERUN = "RERUN"


class Restart(StrEnum):
    """Why a workflow whose code has ended will run again. It first waits for its open steps to stop."""

    RETRY = "RETRY"
    CONTINUE = "CONTINUE"
    RERUN = "RERUN"


@dataclass(slots=True)
class Lease:
    """The attempt that may still report. It outlives its expiry, until something supersedes it."""

    # Its retry and poll, as a serialized offer. Empty with neither.
    options: bytes
    nonce: str
    worker_id: str
    started_at: float
    expires_at: float
    progress_at: float
    # Like `options`, these are the stage's own, or else the defaults that its worker offered.
    timeout: float | None
    progress_timeout: float | None
    # The worker has been heard from. Until then the lease can be lost, but cannot time out.
    confirmed: bool = False
    log_count: int = 0
    # After its loss, the stage has backed off a second time.
    backed_off_again: bool = False
    # Since when its stage had been READY.
    ready_at: float = 0.0
    # The end of its execution id.
    tag: str | None = None

    @property
    def retry(self) -> pipeline_pb2.Retry | None:
        offer = HandlerOffer.FromString(self.options)
        return offer.retry if offer.HasField("retry") else None

    @property
    def poll(self) -> pipeline_pb2.Poll | None:
        offer = HandlerOffer.FromString(self.options) if self.options else None
        return offer.poll if offer and offer.HasField("poll") else None

    @property
    def timeout_at(self) -> float:
        return inf if self.timeout is None else self.started_at + self.timeout

    @property
    def deadline(self) -> float:
        """When the first of the two timeouts comes."""
        if self.progress_timeout is None:
            return self.timeout_at
        return min(self.timeout_at, self.progress_at + self.progress_timeout)


@dataclass(slots=True)
class Workflow:
    """What a stage has once it has started as a workflow."""

    seed: str
    started_at: float
    last_entry_at: float
    context_size: int
    entry_count: int = 1
    # The last entry that its code has seen, and the attempt in which it did.
    consumed: int = 0
    last_turn: int = 0
    # Goes up when a rerun rewrites the history.
    history_version: int = 0
    patches: dict[str, int] = field(default_factory=dict)
    # NO_ENTRY from when it is to be cancelled until its steps have stopped.
    cancel_entry: int | None = None
    cancel_entry_at: float = 0.0
    failed_at: int = 0
    stalls: int = 0
    # The positions of the cancelled or shielded steps that compensation must wait for. Some may have ended.
    unstopped: list[int] = field(default_factory=list)
    # The version of the workflow rules that its history began with.
    rules: int = 1
    # The numbers of the shielded steps that were open when its code was cancelled.
    spared: list[int] = field(default_factory=list)
    restart: Restart | None = None
    restart_at: float = 0.0
    # The size of the input with which it is about to continue as new.
    next_input_size: int = 0
    # Its worker reported that no step after `failed_at` was a reaction to the failure.
    uncompensated: bool = False
    # The worker's checksums of the values that the code has written, and the last entry that changed any.
    published: dict[str, int] = field(default_factory=dict)
    published_at: int = 0
    background_error: str = ""
    asked_to_stop_at: float = 0.0
    # The worker's checksums, by which a replay tells that a field was renamed.
    unmatched_names: list[int] = field(default_factory=list)
    # The snapshot that the context at its start is stored against, if any. See `snapshots.py`.
    snapshot: int | None = None
    # The position of a compensation that waits for steps which `unstopped` lists no more. See `compensations.py`.
    held_compensation: int | None = None


@dataclass(slots=True)
class Step:
    """What a workflow's child has. `asked_at` and `given_up_at` are numbers of the workflow's entries."""

    number: int
    kind: int
    target: str
    asked_at: int
    input_size: int
    input_replaced: bool = False
    # The entry that tells of its end.
    entry: int | None = None
    entry_at: float = 0.0
    given_up_at: int | None = None
    # These three identify it when its workflow runs again. Steps of the first release have none of them.
    place: str = ""
    input_digest: str = ""
    # How often its workflow had continued as new.
    continuation: int | None = None
    # A cancel of its workflow waits for clean-up to end, and passes by a shielded step.
    is_cleanup: bool = False
    is_shielded: bool = False
    # Orders its outcome among the run's signals: the number of the signal that it took, or else the
    # number of signals that had come when it ended, plus a half.
    arrival: float = 0.0
    # The signal that it took and has given back, which it takes again if its workflow is resumed.
    returned_signal: int | None = None
    # Its code says that it is no compensation.
    undoes_nothing: bool = False
    # Of the stage at this position, which is among those that it waits for, it waits only for the beginning.
    begins_with: int | None = None

    @property
    def is_protected(self) -> bool:
        return self.is_cleanup or self.is_shielded

    @property
    def is_ended_by_stop(self) -> bool:
        """Whether a stop of its workflow cancels it. The workflow's timers are its own to give up."""
        return self.kind != STEP_KIND_SLEEP and not self.is_protected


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


@dataclass(slots=True)
class RunQueue:
    """The positions of a run's READY stages of one handler, priority and limiter. Some may have left since."""

    first: int
    behind: deque[int] = field(default_factory=deque)


@dataclass(slots=True)
class Context:
    """A run's shared values, as JSON text by key."""

    values: dict[str, str] = field(default_factory=dict)
    # A deleted secret stays as None, so that its key stays secret.
    secrets: dict[str, str | None] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Run:
    id: str
    app: str
    name: str
    labels: dict[str, str]
    priority: int
    idempotency_key: str | None
    fingerprint: str | None
    result_position: int
    created_at: float
    starts_at: float
    schedule: str | None = None
    scheduled_for: float | None = None
    # The W3C trace context of whoever started it.
    traceparent: str = ""
    tracestate: str = ""

    status: RunStatus = RunStatus.RUNNING
    # Goes up with every transaction that changes the run.
    version: int = 0
    # Its versions when a stage last ended or was reset, and when the run was last reopened or resumed.
    outcomes_changed_in: int = 0
    restarted_in: int = 0
    # Goes up when the graph is reworked, after which another server's copy can't be patched up.
    graph_version: int = 0
    # The first release counted continuations here. See `idempotency.py`.
    released_continuations: int = 0
    # It outlasts the run's end, so that a rerun lifts no pause.
    paused: bool = False
    has_skipped: bool = False
    ended_at: float | None = None
    failed_position: int | None = None
    # Those of that stage and its error, while the run is FAILED.
    failed_handler: str | None = None
    failed_code: str | None = None
    next_position: int = 0
    stage_count: int = 0
    open_count: int = 0
    context_size: int = 0
    signal_count: int = 0
    unread_count: int = 0
    # A rerun that waits for workflows to compensate: the stage that it names, if any, and their positions.
    pending_rerun: str | None = None
    rerun_awaits: list[int] = field(default_factory=list)
    # The positions of the last few workflows that were stopped or had a task fail, for `waiting_on` to look at.
    noted_workflows: Sequence[int] = ()
    # By attempt name: attempts that the server has ended, and whose handlers may still be at work. Each is its
    # lease's nonce and expiry, and the names of the concurrency limiters at which it still holds a place.
    stopping: dict[str, tuple[str, float, list[str]]] = field(default_factory=dict)
    # What its stages take in memory, the hidden ones too. The first release did not store it.
    stage_bytes: int = 0
    # Its version when its context last changed.
    context_changed_in: int = 0
    # The numbers of its stored snapshots of the context, the keys that have changed since the last of those if
    # they are few, and the bytes of such changes that workflows have stored. See `snapshots.py`.
    snapshots: Sequence[int] = ()
    changed_keys: list[str] | None = None
    change_bytes: int = 0
    # The large operation whose rows are still being written. Until that is done, nobody may read its stages.
    operation: str | None = None
    # Until when a server keeps it for a large operation, or when one last ended. No lease is renewed meanwhile.
    busy_until: float = 0.0
    # The status that its row has.
    stored_status: RunStatus | None = None

    context: Context = field(default_factory=Context)
    stages: dict[int, Stage] = field(default_factory=dict)
    by_name: dict[str, Stage] = field(default_factory=dict)
    top_level: list[int] = field(default_factory=list)
    keys: Keys = field(default_factory=Keys, repr=False)
    # By name: the last number that a workflow's step got for repeating it.
    name_counts: dict[str, int] = field(default_factory=dict)
    unread: Unread = field(default_factory=Unread, repr=False)
    # By signal name, as a heap: the stages that may be waiting for one.
    signal_waits: dict[str, list[int]] = field(default_factory=dict)
    # The names of signals that were just given back, for which other stages may be waiting.
    returned_signals: list[str] = field(default_factory=list)
    # By a workflow's position: the waits of its child workflows, at any depth, whose signals may be unseen.
    taken_below: dict[int, dict[int, None]] = field(default_factory=dict)
    run_queues: dict[RunQueueKey, RunQueue] = field(default_factory=dict)

    @property
    def next_version(self) -> int:
        """The version that it gets when the present transaction commits."""
        return self.version + 1

    @property
    def size(self) -> int:
        """About how many bytes it takes in memory, with its stages, unread signals and context."""
        stage_bytes = max(self.stage_bytes, self.stage_count * STAGE_BYTES)
        return STAGE_BYTES + stage_bytes + self.unread_count * _SIGNAL_BYTES + self.context_size

    def index(self, stages: Sequence[Stage]) -> None:
        """Take in new stages, given in order of position."""
        kept = []
        for stage in stages:
            self.keys.index(stage, self.released_continuations)
            if not stage.removed:
                self.stages[stage.position] = self.by_name[stage.name] = stage
                kept.append(stage)

        for stage in kept:
            self.note_wait(stage)
            self._link(stage)

    def reindex(self) -> None:
        """Derive everything anew, after stages were removed or reset."""
        stages = list(self.stages.values())
        self.stages, self.by_name, self.top_level, self.signal_waits = {}, {}, [], {}
        self.name_counts, self.run_queues = {}, {}
        for stage in stages:
            stage.forget_edges()
        self.index(stages)

    def reindex_below(self, workflow: Stage, below: Sequence[Stage]) -> None:
        """Like `reindex`, for all the stages under a workflow, provided that no edge leads to or from the rest."""
        workflow.children, workflow.settled_children = [], 0
        workflow.forget_derived()
        for stage in below:
            stage.forget_edges()

        for stage in sorted(below, key=attrgetter("position")):
            self.keys.index(stage, self.released_continuations)
            if stage.removed:
                del self.stages[stage.position], self.by_name[stage.name]
            else:
                self._link(stage)

        # Numbering starts again, unless so many names remain that finding the free ones would be slow.
        if len(below) * 10 >= len(self.stages):
            self.name_counts = {}

    def _link(self, stage: Stage) -> None:
        self.children_of(self.parent_of(stage)).append(stage.position)
        for position in stage.waits_for:
            self.stages[position].dependents.append(stage.position)

    def note_wait(self, stage: Stage) -> None:
        """Index a stage that waits for a signal or a worker, or has taken a signal for a child workflow."""
        if stage.signal_number is not None and stage.step is not None:
            for above in list(self.ancestors(stage))[1:]:
                self.taken_below.setdefault(above.position, {})[stage.position] = None
        elif stage.signal is not None and stage.status is StageStatus.WAITING_FOR_SIGNAL:
            heappush(self.signal_waits.setdefault(stage.signal, []), stage.position)
        elif stage.status is StageStatus.READY and stage.lease is None:
            line = self.run_queues.setdefault(stage.run_queue_key, RunQueue(stage.position))
            if stage.queued_at is None:
                line.behind.append(stage.position)
            else:
                line.first = stage.position

    def first_waiting_for(self, signal: str) -> Stage | None:
        candidates = self.signal_waits.get(signal, [])
        while candidates:
            stage = self.stages.get(candidates[0])
            if stage is not None and stage.status is StageStatus.WAITING_FOR_SIGNAL:
                return stage
            heappop(candidates)
        return None

    def note_workflow(self, stage: Stage) -> None:
        if stage.position not in self.noted_workflows:
            self.noted_workflows = [stage.position, *self.noted_workflows][:_WORKFLOWS_NOTED]

    def stage_named(self, name: str) -> Stage:
        if name not in self.by_name:
            raise NotFound(f"run {self.id} has no stage {quoted(name)}")
        return self.by_name[name]

    def require_open(self, consequence: str) -> None:
        if self.status.is_terminal:
            raise Conflict(f"run {self.id} has already ended as {self.status}, so {consequence}")

    def refuse_while_cancelling(self) -> None:
        if self.status is RunStatus.CANCELLING:
            raise Conflict(f"run {self.id} is being cancelled")

    def at(self, positions: Iterable[int]) -> Iterator[Stage]:
        return map(self.stages.__getitem__, positions)

    def parent_of(self, stage: Stage) -> Stage | None:
        return None if stage.parent is None else self.stages[stage.parent]

    def ancestors(self, stage: Stage) -> Iterator[Stage]:
        while stage.parent is not None:
            yield (stage := self.stages[stage.parent])

    def lineage(self, stage: Stage) -> str:
        """The positions of the outermost workflows among a stage and its ancestors, such as `0.17.`."""
        workflows = [each.position for each in (stage, *self.ancestors(stage)) if each.is_workflow]
        return "".join(f"{position}." for position in workflows[::-1][:_LINEAGE_DEPTH])

    def children_of(self, parent: Stage | None) -> list[int]:
        return self.top_level if parent is None else parent.children

    def steps_of(self, workflow: Stage) -> Iterator[tuple[Stage, Step]]:
        return ((child, child.step) for child in self.at(workflow.children) if child.step is not None)

    def children_have_settled(self, stage: Stage) -> bool:
        while stage.settled_children < len(stage.children):
            if not self.stages[stage.children[stage.settled_children]].settled:
                return False
            stage.settled_children += 1
        return True

    def descends_from(self, stage: Stage, ancestor: Stage) -> bool:
        """Whether `stage` is `ancestor`, or was appended under it."""
        while stage.position > ancestor.position and stage.parent is not None:
            stage = self.stages[stage.parent]
        return stage is ancestor

    def own_subtree(self, root: Stage) -> Iterator[Stage]:
        """Without the steps of workflows, which are their own affair."""
        return self.subtree(root, with_steps=False)

    def subtree(self, root: Stage, *, with_steps: bool = True) -> Iterator[Stage]:
        """`root` and all that was appended under it, each stage before its children."""
        unvisited = [root]
        while unvisited:
            stage = unvisited.pop()
            yield stage
            if stage.children and (with_steps or stage.workflow is None):
                unvisited.extend(self.at(reversed(stage.children)))

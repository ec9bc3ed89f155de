"""A run and its stages as the rules see them: everything but the payloads."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from heapq import heappop
from operator import attrgetter

from perdure._shared.enums import RunStatus, StageStatus
from perdure._shared.errors import Conflict, NotFound
from perdure._shared.truncation import quoted
from perdure_server.core.model.idempotency import Keys
from perdure_server.core.model.stage import STAGE_BYTES, RunQueueKey, Stage
from perdure_server.core.model.unread_signals import UnreadSignals
from perdure_server.core.model.workflow import Step

_WORKFLOWS_NOTED = 8
_LINEAGE_DEPTH = 16
_SIGNAL_BYTES = 512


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
    unread: UnreadSignals = field(default_factory=UnreadSignals, repr=False)
    # By signal name, as a heap: the stages that may be waiting for one.
    signal_waits: dict[str, list[int]] = field(default_factory=dict)
    # The names of signals that were just given back, for which other stages may be waiting.
    returned_signals: list[str] = field(default_factory=list)
    # By a workflow's position: the waits of its child workflows, at any depth, whose signals may be unseen.
    descendant_signal_waits: dict[int, dict[int, None]] = field(default_factory=dict)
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
            stage.kind.index(self, stage)
            self._link(stage)

    def reindex(self) -> None:
        """Derive everything anew, after stages were removed or reset."""
        stages = list(self.stages.values())
        self.stages, self.by_name, self.top_level, self.signal_waits = {}, {}, [], {}
        self.name_counts, self.run_queues = {}, {}
        for stage in stages:
            stage.clear_edges()
        self.index(stages)

    def reindex_below(self, workflow: Stage, descendants: Sequence[Stage]) -> None:
        """Like `reindex`, for all the stages under a workflow, provided that no edge leads to or from the rest."""
        workflow.children, workflow.settled_children = [], 0
        workflow.clear_caches()
        for stage in descendants:
            stage.clear_edges()

        for stage in sorted(descendants, key=attrgetter("position")):
            self.keys.index(stage, self.released_continuations)
            if stage.removed:
                del self.stages[stage.position], self.by_name[stage.name]
            else:
                self._link(stage)

        # Numbering starts again, unless so many names remain that finding the free ones would be slow.
        if len(descendants) * 10 >= len(self.stages):
            self.name_counts = {}

    def _link(self, stage: Stage) -> None:
        self.children_of(self.parent_of(stage)).append(stage.position)
        for position in stage.waits_for:
            self.stages[position].dependents.append(stage.position)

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

"""A run as the core sees it: its own state, its stages and its indexes, but none of its payloads.

The stages form two structures. Parents and children form a tree: a stage's children are the stages that it appended
or spawned, or its steps if it is a workflow. Dependencies (`Stage.waits_for`) form an acyclic graph.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from heapq import heappop
from operator import attrgetter

from perdure._shared.enums import RunStatus, StageStatus
from perdure._shared.errors import Conflict, NotFound
from perdure._shared.truncation import quoted
from perdure_server.core.model.admission import Admission, Window, queue_of_key
from perdure_server.core.model.entity import EntityCall
from perdure_server.core.model.idempotency import Keys
from perdure_server.core.model.stage import STAGE_BYTES, RunQueueKey, Stage
from perdure_server.core.model.unread_signals import UnreadSignals
from perdure_server.core.model.workflow import Step

_WORKFLOWS_NOTED = 8
_LINEAGE_DEPTH = 16
_SIGNAL_BYTES = 512


@dataclass(slots=True)
class RunQueue:
    """A run's READY stages that have the same route, priority and limiter. See `graph/fair_queue.py`."""

    # The position of the one stage in this queue that is offered to workers. The other stages wait behind it.
    first: int
    # The positions of the other stages, in order. A stage that is no longer READY is skipped when it is reached.
    behind: deque[int] = field(default_factory=deque)


@dataclass(slots=True)
class Context:
    """A run's shared values, as JSON text by key."""

    values: dict[str, str] = field(default_factory=dict)
    # The values that views must mask. A deleted secret stays as None, so that a later value under the same key is a
    # secret too.
    secrets: dict[str, str | None] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Run:
    # What the run is. These fields are set when it starts.

    id: str
    app: str
    # The name of its pipeline.
    name: str
    # The labels that it was started with, which policies match. See `current_labels`.
    labels: dict[str, str]
    # The priority of each stage that sets none of its own.
    priority: int
    # The caller's key for the start, if it gave one, and a hash of the pipeline. The hash tells a repeat of the start
    # from a different start with the same key.
    idempotency_key: str | None
    fingerprint: str | None
    # The position of the stage whose output is the run's result.
    result_position: int
    created_at: float
    # No stage begins before this time. It equals `created_at` unless the start was delayed.
    starts_at: float
    # The name of the schedule that started the run, if any, and the time of that tick.
    schedule: str | None = None
    scheduled_for: float | None = None
    # The W3C trace context of the caller that started the run.
    traceparent: str = ""
    tracestate: str = ""
    # Among the runs with this `name` and `key`, only one is under way at a time.
    key: str | None = None
    entity_call: EntityCall | None = None
    # If the run's stored row can't be decrypted, this says so. Most other fields are then wrong, and the run may only
    # be listed.
    damage: str = ""

    # The run's progress.

    status: RunStatus = RunStatus.RUNNING
    # Whether an operator has paused the run. This stays set after the run has ended, so a rerun reopens the run as
    # PAUSED.
    paused: bool = False
    # Whether any stage has ever been skipped. If so, the check for dependency cycles cannot leave out finished stages,
    # because a rerun could make them wait again.
    has_skipped: bool = False
    # Set exactly while the status is terminal.
    ended_at: float | None = None
    # The position of the first stage that failed outside any workflow. Its error becomes the run's error.
    failed_position: int | None = None
    # The handler and error code of the stage at `failed_position`, by which runs are searched. Both are set only while
    # the run is FAILED.
    failed_handler: str | None = None
    failed_code: str | None = None
    # These say more, and are None for a run that failed in the first release. See `runs/causes.py`.
    failed_step: str | None = None
    failed_type: str | None = None
    failed_place: str | None = None
    # The positions of the last few workflows that were asked to stop or reported a background error. A view
    # reads these stages to explain why the run is waiting.
    noted_workflows: Sequence[int] = ()

    # The labels that were set since the start, with None for each deleted label.
    label_changes: dict[str, str | None] | None = None

    # The run's dealings with other runs, which `coordination/` has the rules for. `follow_up_at` is the run's own
    # timer. When it is due, the engine does whatever needs another run or an admission queue.
    follow_up_at: float | None = None
    # The run waits for its turn, so none of its stages may begin or be leased.
    is_waiting: bool = False
    # The name of the admission queue in which the run waits, if any, and the ticket that gives its order there.
    queue: str | None = None
    ticket: int | None = None
    admission: Admission | None = None
    window: Window | None = None
    # A step of some run may be waiting for this run's end, or for its answer to a call.
    is_watched: bool = False
    # The numbers of the calls that have been answered, and for which such a step may still be waiting.
    unrelayed_calls: Sequence[int] = ()

    # The run's versions. `version` goes up by one with every transaction that changes the run.

    version: int = 0
    # The version at which a stage last ended or was reset, and the version at which the run was last reopened
    # or resumed. See `runs/staleness.py`.
    outcomes_changed_in: int = 0
    restarted_in: int = 0
    # The version at which the context last changed, so that a server reloads the context only when it must.
    context_changed_in: int = 0
    # This goes up when stages are removed or reset, or a history loses an entry. Another server must then reload the
    # whole run, since reading only the changed stages would not update its cached copy correctly.
    graph_version: int = 0

    # The run's counters. `next_position` is the position that the next new stage gets, and never goes down.

    next_position: int = 0
    # How many stages the run has, without the removed stages, and how many of them have not ended. The run ends
    # when `open_count` reaches 0.
    stage_count: int = 0
    open_count: int = 0
    # About how many bytes of memory the stages take, including the removed stages. The first release did not
    # store this.
    stage_bytes: int = 0
    # The size in bytes of the context, as one JSON object with its hints.
    context_size: int = 0
    # How many signals the run has ever accepted, which is also the number of the latest signal.
    signal_count: int = 0
    # How many signals are unread. Unlike `len(unread)`, this includes the signals that no wait may take because a
    # workflow could not read their payloads.
    unread_count: int = 0
    # How many calls have no answer yet, whether or not a wait has taken them.
    open_call_count: int = 0
    # The offsets of the latest chunk in any of the run's streams, resets included, and of the latest reset.
    last_offset: int = 0
    last_reset: int = 0
    # Changes with every chunk. If the database goes back, offsets are used again, but this value is not.
    stream_checksum: int = 0
    # How often any of the run's workflows continued as new under the first release, which made this count part of its
    # idempotency keys. See `idempotency.py`.
    released_continuations: int = 0

    # Work that is waiting for workflows or handlers to stop.

    # Set while a rerun waits for workflows to compensate. It is the name of the stage to rerun, or an empty
    # string for a rerun of whatever failed. `rerun_awaits` has the positions of those workflows.
    pending_rerun: str | None = None
    rerun_awaits: list[int] = field(default_factory=list)
    # The attempts that the server has ended while their handlers may still be running, by attempt name. Each
    # value is the lease's nonce, its expiry, and the limiters at which the attempt still has a slot.
    # See `attempts/concurrency_slots.py`.
    stopping: dict[str, tuple[str, float, list[str]]] = field(default_factory=dict)

    # The stored copies of the run's context that workflows replay from. See `workflows/snapshots.py`. `snapshots` lists
    # their numbers, oldest first.

    snapshots: Sequence[int] = ()
    # The keys that have changed since the latest snapshot. None if there are too many, or there is no snapshot.
    changed_keys: list[str] | None = None
    # The total size in bytes of the differences from the latest snapshot that workflows have stored.
    change_bytes: int = 0

    # The state of the run's rows, which the engine and the store set. `operation` is the id of a large operation that
    # is still writing those rows. Nobody may read the stages meanwhile.

    operation: str | None = None
    # When the run's busy mark expires, or else when the last mark ended. A server marks a run busy while it applies a
    # large operation. No lease can be renewed meanwhile, so leases get a grace period afterwards.
    busy_until: float = 0.0
    # The status in the run's row, or None if the run has no row yet.
    stored_status: RunStatus | None = None
    # The labels by which the run is indexed, if they have changed since its row was written.
    stored_labels: dict[str, str] | None = None

    # The run's context, stages and unread signals, which have rows of their own.

    context: Context = field(default_factory=Context)
    # The stages by position, in order of position. Removed stages are not here.
    stages: dict[int, Stage] = field(default_factory=dict)
    unread: UnreadSignals = field(default_factory=UnreadSignals, repr=False)
    # The numbers of the calls that have no answer yet.
    open_calls: set[int] = field(default_factory=set)

    # The remaining fields are indexes and working state, and are not stored.

    by_name: dict[str, Stage] = field(default_factory=dict)
    # The positions of the stages that have no parent.
    top_level: list[int] = field(default_factory=list)
    keys: Keys = field(default_factory=Keys, repr=False)
    # For each step name, the last suffix that was given out: 3 means that `name#3` was the latest.
    name_counts: dict[str, int] = field(default_factory=dict)
    # For each name without its suffix, the highest suffix among the stages before position `suffixes_known_to`.
    highest_suffixes: dict[str, int] = field(default_factory=dict)
    suffixes_known_to: int = 0
    # For each signal name, a heap of the positions of the stages that wait for it. A stage that has stopped waiting
    # stays in the heap until it reaches the top.
    signal_waits: dict[str, list[int]] = field(default_factory=dict)
    # The names of the signals that waits have just given back. `progress.advance` offers them to other waits.
    returned_signals: list[str] = field(default_factory=list)
    # For a workflow's position, an ordered set of the positions of the waits in its child workflows, at any
    # depth, that have taken a signal which the child's code may not have seen yet. See `workflows/history.py`.
    descendant_signal_waits: dict[int, dict[int, None]] = field(default_factory=dict)
    # The run's READY stages, in one queue for each route, priority and limiter. See `graph/fair_queue.py`.
    run_queues: dict[RunQueueKey, RunQueue] = field(default_factory=dict)
    # The positions of the steps whose requests to other runs are yet to be sent or withdrawn, and of those that wait
    # for another run. A step stays in these sets until a reader finds that it no longer belongs there.
    due_requests: set[int] = field(default_factory=set)
    run_waits: set[int] = field(default_factory=set)

    @property
    def next_version(self) -> int:
        """The version that the run gets when the current transaction commits."""
        return self.version + 1

    @property
    def current_labels(self) -> dict[str, str]:
        """The labels that views show and filter by."""
        return self.labels_after(self.label_changes)

    def labels_after(self, changes: dict[str, str | None] | None) -> dict[str, str]:
        if not changes:
            return self.labels
        return {key: value for key, value in (self.labels | changes).items() if value is not None}

    @property
    def key_queue(self) -> str | None:
        """The name of the admission queue of the run's key."""
        return None if self.key is None else queue_of_key(self.name, self.key)

    @property
    def has_key_slot(self) -> bool:
        return self.admission is not None and self.key_queue in self.admission.slots

    @property
    def size(self) -> int:
        """About how many bytes of memory the run takes, with its stages, unread signals and context."""
        stage_bytes = max(self.stage_bytes, self.stage_count * STAGE_BYTES)
        return STAGE_BYTES + stage_bytes + self.unread_count * _SIGNAL_BYTES + self.context_size

    def is_delayed(self, now: float) -> bool:
        """Return whether the run's start is yet to come. A clock that goes back delays no run that had no delay."""
        return self.starts_at > max(now, self.created_at)

    def index(self, stages: Sequence[Stage]) -> None:
        """Add stages to the run and to its indexes. They must be given in order of position."""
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
        """Rebuild the run's indexes and its stages' edges, after stages were removed or reset."""
        stages = list(self.stages.values())
        self.stages, self.by_name, self.top_level, self.signal_waits = {}, {}, [], {}
        self.run_queues = {}
        self._forget_suffixes()
        for stage in stages:
            stage.clear_edges()
        self.index(stages)

    def reindex_below(self, workflow: Stage, descendants: Sequence[Stage]) -> None:
        """Like `reindex`, but only for a workflow's descendants. No dependency may link them to other stages."""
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

        # Let new steps use the freed names, unless so many stages remain that searching for a free suffix would be
        # slow.
        if len(descendants) * 10 >= len(self.stages):
            self._forget_suffixes()

    def _forget_suffixes(self) -> None:
        self.name_counts, self.highest_suffixes, self.suffixes_known_to = {}, {}, 0

    def _link(self, stage: Stage) -> None:
        self.children_of(self.parent_of(stage)).append(stage.position)
        for position in stage.waits_for:
            self.stages[position].dependents.append(stage.position)

    def first_waiting_for(self, signal: str) -> Stage | None:
        """Return the stage with the lowest position that is waiting for a signal of this name, if any."""
        candidates = self.signal_waits.get(signal, [])
        while candidates:
            stage = self.stages.get(candidates[0])
            if stage is not None and stage.status is StageStatus.WAITING_FOR_SIGNAL:
                return stage
            heappop(candidates)
        return None

    def note_workflow(self, stage: Stage) -> None:
        """Add the stage to `noted_workflows`, dropping the oldest entry if the list is full."""
        if stage.position not in self.noted_workflows:
            self.noted_workflows = [stage.position, *self.noted_workflows][:_WORKFLOWS_NOTED]

    def stage_named(self, name: str) -> Stage:
        if name not in self.by_name:
            raise NotFound(f"run {self.id} has no stage {quoted(name)}")
        return self.by_name[name]

    def require_open(self, consequence: str) -> None:
        """Raise `Conflict` if the run has ended. `consequence` completes the error's sentence."""
        if self.status.is_terminal:
            raise Conflict(f"run {self.id} has already ended as {self.status}, so {consequence}")

    def refuse_while_cancelling(self) -> None:
        if self.status is RunStatus.CANCELLING:
            raise Conflict(f"run {self.id} is being cancelled")

    def at(self, positions: Iterable[int]) -> Iterator[Stage]:
        """Return the stages at these positions."""
        return map(self.stages.__getitem__, positions)

    def parent_of(self, stage: Stage) -> Stage | None:
        return None if stage.parent is None else self.stages[stage.parent]

    def ancestors(self, stage: Stage) -> Iterator[Stage]:
        while stage.parent is not None:
            yield (stage := self.stages[stage.parent])

    def lineage(self, stage: Stage) -> str:
        """Return the positions of the workflows among a stage's ancestors and itself, outermost first: `0.17.`."""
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
        """Return whether `stage` is `ancestor` or one of its descendants."""
        while stage.position > ancestor.position and stage.parent is not None:
            stage = self.stages[stage.parent]
        return stage is ancestor

    def own_subtree(self, root: Stage) -> Iterator[Stage]:
        """Like `subtree`, but without the steps of workflows, whose outcomes matter only to their workflow's code."""
        return self.subtree(root, with_steps=False)

    def subtree(self, root: Stage, *, with_steps: bool = True) -> Iterator[Stage]:
        """Yield `root` and all its descendants, each stage before its children."""
        unvisited = [root]
        while unvisited:
            stage = unvisited.pop()
            yield stage
            if stage.children and (with_steps or stage.workflow is None):
                unvisited.extend(self.at(reversed(stage.children)))

"""The records of a workflow's current history, and of each step in it.

A history is a list of entries, numbered from 1. The first entry starts the workflow, each later one gives the outcome
of a step, and at most one cancels the workflow. In a field that stores an entry's number, 0 means no entry.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple


class Restart(StrEnum):
    """Why a workflow whose code has ended will run again. It first waits for its open steps to stop."""

    RETRY = "RETRY"
    CONTINUE = "CONTINUE"
    RERUN = "RERUN"


class CancelState(StrEnum):
    """How far the cancellation of a workflow's code has got."""

    NONE = "NONE"
    # The workflow was asked to stop. Its history gets no cancel entry until its steps have stopped.
    REQUESTED = "REQUESTED"
    # The cancel entry is in the history, at `Workflow.cancel_entry`.
    WRITTEN = "WRITTEN"
    # The code returned on the outcome of a step that the request had to wait for, so the workflow has completed.
    TOO_LATE = "TOO_LATE"


class EntryState(StrEnum):
    """Whether a workflow's history has an entry for the outcome of a step."""

    # The step is still open, or its entry is delayed so that outcomes enter the history in order of arrival.
    AWAITED = "AWAITED"
    # The workflow's code will never be told the outcome, as when it has cancelled a wait.
    OMITTED = "OMITTED"
    # The outcome is in the history, at `Step.entry`.
    WRITTEN = "WRITTEN"


class LostTurn(NamedTuple):
    """A turn whose lease expired while its worker may have been running a local step."""

    attempt: int
    worker_id: str
    # The last entry that the code can have seen in that turn.
    entry_count: int


@dataclass(slots=True)
class Workflow:
    """A workflow's current history. Continuing as new, or starting afresh, replaces this record."""

    # The seed of the random numbers that the workflow's code draws.
    seed: str
    started_at: float
    last_entry_at: float
    # The size in bytes of the run's context when the history began.
    context_size: int
    entry_count: int = 1
    # The last entry that the code has seen in a turn that was accepted. It is at most `entry_count`.
    # The entries up to here never change, except by a retry or a rerun, which raises `history_version`.
    consumed: int = 0
    # The attempt number of the last accepted turn. A worker's cached instance is valid only if it took that turn.
    last_turn: int = 0
    # This goes up whenever entries are removed or renumbered, so that workers drop their cached workflow instances.
    history_version: int = 0
    # The version of the workflow rules that the history began with. Every replay uses the same version.
    rules: int = 1
    # The version of the user's workflow that the history belongs to.
    version: int = 1
    # The code id of the worker that had the last turn, and the value of `consumed` when that code first had one.
    code_id: str = ""
    code_since: int = 0
    # The tag of that worker's session.
    worker_tag: str = ""
    # See `Route.misfits`.
    misfits: Sequence[str] = ()
    # For each id that the code has passed to `workflow.patched`, the entry on which it first did.
    patches: dict[str, int] = field(default_factory=dict)
    # The number of the run's context snapshot, if the workflow stores its starting context only as the differences from
    # that snapshot. See `snapshots.py`.
    snapshot: int | None = None
    # `Run.label_changes` when the history began.
    label_changes: dict[str, str | None] | None = None

    cancel_state: CancelState = CancelState.NONE
    cancel_entry: int = 0
    cancel_entry_at: float = 0.0
    asked_to_stop_at: float = 0.0
    # The offset of the first chunk that the code emitted on the cancel entry, or 0.
    first_chunk_on_cancel: int = 0
    # The numbers of the shielded steps that were still open when the code was cancelled.
    spared: list[int] = field(default_factory=list)
    # The positions of the cancelled or shielded steps that a compensation must wait for. Some may have ended.
    unstopped: list[int] = field(default_factory=list)
    # If `unstopped` grows long, one compensation takes over the wait for all those steps, and the list is emptied. This
    # is that compensation's position. Later compensations wait for it to begin. See `compensations.py`.
    held_compensation: int | None = None

    # The entry on which the code met the error that failed it. A retry or a rerun goes on from there.
    failed_at: int = 0
    # Whether the worker reported that none of the steps after `failed_at` was a reaction to the error, so that the code
    # has undone nothing.
    uncompensated: bool = False
    # How many turns in a row have stalled.
    stalls: int = 0
    # When the first of those turns stalled. The first release did not store this.
    stalled_at: float | None = None
    # The error of a task in the workflow's code that nothing has awaited. Views show it.
    background_error: str = ""
    restart: Restart | None = None
    restart_at: float = 0.0
    # The size of the input with which the workflow is about to continue as new.
    next_input_size: int = 0

    # The worker's checksums of the context values that the code has written, and the last entry on which it
    # changed any or answered a call.
    published: dict[str, int] = field(default_factory=dict)
    published_at: int = 0
    # The worker's checksums of field names, by which a replay notices that a field was renamed.
    unmatched_names: list[int] = field(default_factory=list)

    # Set from a turn's loss until a later turn has asked for the step that may have begun. See `local_steps.py`.
    lost_turn: LostTurn | None = None

    # True only during a decision: the code has seen every entry and is idle, although its turn has not ended.
    is_idle: bool = False

    # The remaining fields are caches. They are not stored, and `history.py` builds each when it is needed.
    # For each entry, the position of the step that it is about, and the entry's time.
    entries: list[int | None] | None = None
    entry_times: list[float] | None = None
    # The positions of the steps that a requested cancellation may still be waiting for.
    stopping_steps: list[int] | None = None
    # The finished steps whose outcomes have no entry yet, as a heap of `(Step.arrival, position)`.
    held_outcomes: list[tuple[float, int]] | None = None

    @property
    def has_seen_cancel(self) -> bool:
        """Whether the code has got the cancel entry, in a turn that was accepted."""
        return 0 < self.cancel_entry <= self.consumed

    def has_cut_off(self, step: "Step") -> bool:
        """Return whether the history has a cancel entry that ends the code's wait for this step, if it still waits."""
        return step.asked_at < self.cancel_entry and not step.is_protected

    def request_cancel(self, now: float) -> None:
        self.cancel_state, self.cancel_entry, self.asked_to_stop_at = CancelState.REQUESTED, 0, now

    def clear_caches(self) -> None:
        self.entries = self.entry_times = self.stopping_steps = self.held_outcomes = None


@dataclass(slots=True)
class Step:
    """The extra record of a stage that a workflow's code asked for: its place in that workflow's history."""

    # The step's number in its workflow, from 1, in the order in which the code asked for the steps.
    number: int
    # A replay must ask for a step of this `StepKind` and this target, such as a handler's name.
    kind: int
    target: str
    # The last entry that the code had seen when it asked for the step.
    asked_at: int
    # The size of the input that the code gave. If `input_replaced`, that input is the FIRST_INPUT payload.
    input_size: int
    input_replaced: bool = False

    entry_state: EntryState = EntryState.AWAITED
    entry: int = 0
    entry_at: float = 0.0
    # The last entry that the code had seen when it cancelled the step, if it did.
    given_up_at: int | None = None
    # Where the step's outcome falls among the run's signals, which are numbered in order of arrival. A wait for a
    # signal has that signal's number. Another step has 3.5, say, if it ended after signal 3 and before signal 4.
    arrival: float = 0.0

    # These three identify the step when its workflow runs again: its place in the code, a digest of its input,
    # and how often the workflow had continued as new. Steps that the first release stored have none of them.
    place: str = ""
    input_digest: str = ""
    continuation: int | None = None

    # The code asked for the step in an `except` or `finally` block. A cancel of the workflow waits for it.
    is_cleanup: bool = False
    # The step belongs to clean-up code. Unlike `is_cleanup`, this is also set for a wait that a cancel would end.
    may_compensate: bool = False
    # The code awaits the step under `asyncio.shield`. A cancel of the workflow leaves it running.
    is_shielded: bool = False
    # The code declared with `compensates=False` that the step is no compensation.
    undoes_nothing: bool = False
    # The position of one stage in `Stage.waits_for` that only needs to have begun. See `compensations.py`.
    begins_with: int | None = None
    # The offset of the first chunk that the workflow's code emitted on this step's entry, or 0.
    first_chunk_on_entry: int = 0

    @property
    def is_awaited(self) -> bool:
        return self.entry_state is EntryState.AWAITED

    @property
    def is_protected(self) -> bool:
        return self.is_cleanup or self.is_shielded

    def set_entry(self, number: int) -> None:
        self.entry_state, self.entry = EntryState.WRITTEN, number

    def omit_entry(self) -> None:
        self.entry_state, self.entry = EntryState.OMITTED, 0

    def await_entry(self) -> None:
        self.entry_state, self.entry = EntryState.AWAITED, 0

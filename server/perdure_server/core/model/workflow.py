"""The records of a workflow and its steps."""

from dataclasses import dataclass, field
from enum import StrEnum

from perdure.v1.workflow_pb2 import STEP_KIND_SLEEP

# In place of an entry's number: the matter is settled, or under way, but the history holds no entry for it.
NO_ENTRY = 0


class Restart(StrEnum):
    """Why a workflow whose code has ended will run again. It first waits for its open steps to stop."""

    RETRY = "RETRY"
    CONTINUE = "CONTINUE"
    RERUN = "RERUN"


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

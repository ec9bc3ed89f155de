"""What is known about each task of a workflow: its place in the code, and whether a cancel must spare it.

A place identifies a step by the chain of tasks that led to it, and by a count within the last task. Unlike a step's
number, a place does not depend on the order in which steps end, so the server can use it to match steps when a
workflow is rerun.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

_LONGEST_PLACE = 40


@dataclass(slots=True)
class _Cleanup:
    """One period in which a task is cleaning up.

    A task is cleaning up while it is in an `except` or `finally` block, or in an `__aexit__`. The tasks that
    it starts meanwhile count as cleaning up too, until the period is over.
    """

    is_over: bool = False
    # The clean-up is not a reaction to an error or a cancel: shielded code reached a `finally` block normally.
    is_routine: bool = False


def _is_reaction(cleanup: _Cleanup | None) -> bool:
    return cleanup is not None and not cleanup.is_over and not cleanup.is_routine


class Scope:
    """The state of one task. `parent` is the scope of the task that started it."""

    __slots__ = (
        "_counts",
        "_inherited_cleanup",
        "_own_cleanup",
        "has_steps",
        "is_bare_wait",
        "is_shielded",
        "last_action",
        "parent",
        "place",
        "was_stopped",
    )

    def __init__(self, parent: "Scope | None" = None, place: str = "") -> None:
        self.parent = parent
        self.place = place
        self.is_shielded = False
        # `Ending` has cancelled the task, because the workflow's code has ended.
        self.was_stopped = False
        # The task does nothing but wait for one signal, approval or sleep, so a shield has no work to protect.
        self.is_bare_wait = False
        # The workflow-wide sequence number of the last step with an effect, or task, that this task made. See
        # `CompensationTracker`.
        self.last_action = 0
        # This task, or a task that it started, has started a step.
        self.has_steps = False
        # The counters from which places are made, by (target, series). The target is a step's handler or
        # signal name, or None for child tasks. The series is "c" during clean-up, and otherwise "".
        self._counts: dict[tuple[str | None, str], int] = {}
        self._own_cleanup: _Cleanup | None = None
        self._inherited_cleanup: _Cleanup | None = None
        if parent is not None:
            self._inherited_cleanup = parent._own_cleanup or parent._inherited_cleanup

    def lineage(self) -> Iterator["Scope"]:
        """Yield this scope, then the scope of the task that started it, and so on."""
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def next_task_place(self) -> str:
        place = f"{self.place}.{self._count(None)}"
        return place if len(place) <= _LONGEST_PLACE else hashlib.sha256(place.encode()).hexdigest()[:20]

    def next_step_place(self, target: str) -> str:
        """Return the next step's place, which is the id that matches it with an earlier step after a rerun.

        Each target, such as a handler, has its own count. Adding a call of one handler therefore does not
        change the places of other handlers' steps.
        """
        return f"{self.place}/{self._count(target)}"

    def _count(self, target: str | None) -> str:
        """Count one more step or task, and return the count as a part of a place.

        Clean-up has its own count. Otherwise a clean-up step would get the same place as the ordinary step
        that an error kept the code from reaching.
        """
        series = (target, "c" if self._own_cleanup else "")
        self._counts[series] = self._counts.get(series, 0) + 1
        return f"{series[1]}{self._counts[series]}"

    def note_step(self) -> None:
        scope: Scope | None = self
        while scope is not None and not scope.has_steps:
            scope.has_steps, scope = True, scope.parent

    def note_cleanup(self, is_cleaning_up: bool, *, handles_error: bool) -> None:
        if is_cleaning_up:
            self._own_cleanup = self._own_cleanup or _Cleanup()
            is_reaction = handles_error or _is_reaction(self._inherited_cleanup)
            self._own_cleanup.is_routine = not is_reaction and self.is_under_shield
        elif self._own_cleanup is not None:
            self._own_cleanup.is_over, self._own_cleanup = True, None

    @property
    def is_cleaning_up(self) -> bool:
        return self._own_cleanup is not None or not (
            self._inherited_cleanup is None or self._inherited_cleanup.is_over
        )

    @property
    def may_be_reacting(self) -> bool:
        """Whether the task is cleaning up, perhaps because of an error or a cancel.

        A `finally` block that shielded code reached normally does not count.
        """
        return _is_reaction(self._own_cleanup or self._inherited_cleanup)

    @property
    def is_under_shield(self) -> bool:
        scope = self.parent if self.is_bare_wait else self
        while scope is not None and not scope.is_shielded:
            scope = scope.parent
        return scope is not None

"""What is known about each task of a workflow: its place in the code, and whether a cancel must spare it."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

_LONGEST_PLACE = 40


@dataclass(slots=True)
class _Cleanup:
    """One stretch of clean-up by a task. The tasks that it starts meanwhile take part in it until it is over."""

    is_over: bool = False
    # It is a `finally` block that shielded work has reached with no error, so it undoes nothing that a cancel did.
    is_routine: bool = False


def _is_reaction(cleanup: _Cleanup | None) -> bool:
    return cleanup is not None and not cleanup.is_over and not cleanup.is_routine


class Scope:
    """A task's place is the path by which it was started, so it is the same in whatever order steps end."""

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
        # The end of the workflow has cancelled its task.
        self.was_stopped = False
        # The task does nothing but wait for one signal, approval or sleep, so a shield has no work to protect.
        self.is_bare_wait = False
        # When it last made a step with an effect, or a task, as a count of such acts in the whole workflow.
        self.last_action = 0
        # It, or a task that it started, has asked for a step.
        self.has_steps = False
        # Of the steps that it has made for each target, and under None of its tasks.
        self._counts: dict[tuple[str | None, str], int] = {}
        self._own_cleanup: _Cleanup | None = None
        self._inherited_cleanup: _Cleanup | None = None
        if parent is not None:
            self._inherited_cleanup = parent._own_cleanup or parent._inherited_cleanup

    def lineage(self) -> Iterator["Scope"]:
        """This scope, the scope of the task that started it, and so on."""
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def next_task_place(self) -> str:
        place = f"{self.place}.{self._count(None)}"
        return place if len(place) <= _LONGEST_PLACE else hashlib.sha256(place.encode()).hexdigest()[:20]

    def next_step_place(self, target: str) -> str:
        """Steps are counted for each target, so that code which gains another kind of step keeps its places."""
        return f"{self.place}/{self._count(target)}"

    def _count(self, target: str | None) -> str:
        """Clean-up is counted apart, or it would take the place of a step that an error has kept the code from."""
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
        """Whether it is cleaning up, other than as a routine part of shielded work."""
        return _is_reaction(self._own_cleanup or self._inherited_cleanup)

    @property
    def is_under_shield(self) -> bool:
        scope = self.parent if self.is_bare_wait else self
        while scope is not None and not scope.is_shielded:
            scope = scope.parent
        return scope is not None

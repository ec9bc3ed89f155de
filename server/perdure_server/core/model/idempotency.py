"""Gives each stage its idempotency key.

A pipeline's stage is identified by its name. A workflow's step is identified by its parent, its target and its
place in the parent's code, which the worker reports. No key depends on the order in which events reached the
server, so a run that is restored from a backup gives its stages the same keys again.

A retry or a rerun removes stages, and the code may then add them again. A removed stage therefore stays as a hidden
row, and the stage that replaces it takes over its key. The key changes only if the removed stage had completed,
because its effect is then meant to happen again.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from perdure._shared import step_identity
from perdure._shared.step_identity import digest

if TYPE_CHECKING:
    from perdure_server.core.model.run import Run
    from perdure_server.core.model.stage import Stage

_Lookup = tuple[object, ...]


def key_of(run: Run, stage: Stage) -> str:
    """Return the key that the stage's handler gets as `ctx.idempotency_key`."""
    return step_identity.idempotency_key(run.id, stage.key, stage.completions)


def key_of_row(run: Run, stage: Stage) -> str:
    """Like `key_of`, for a stage that was read from its row and not added to its run."""
    if not stage.key:
        _adopt_released(stage, run.released_continuations)
    return key_of(run, stage)


def key_prefix(workflow: Stage, continuation: int, kind: int) -> str:
    """Return the text from which the keys of a workflow's new steps of this kind are made.

    A workflow that starts again after it has continued as new repeats continuations whose rows are gone. Those
    steps have completed before, so they need other keys, and no removed stage is left to say so.
    """
    repeats = sum([continuation < reached for reached in workflow.restarted_from])
    return f"{workflow.key}.{continuation}.{repeats}.{kind}"


class Keys:
    """The keys of one run's stages, and the removed stages whose keys are still to be taken over."""

    def __init__(self) -> None:
        # The key of every stage that has a row, including the removed stages.
        self._by_position: dict[int, str] = {}
        self._in_use: set[str] = set()
        # The removed stages that no new stage has replaced yet: by key, and by each tuple that `_lookups` gives them.
        self._replaceable: dict[str, Stage] = {}
        self._by_lookup: dict[_Lookup, dict[str, Stage]] = {}
        # All removed stages, whether replaced or not, by their parent's key. Outside workflows that is an empty string.
        self._hidden: dict[str, list[Stage]] = {}

    def index(self, stage: Stage, released_continuations: int) -> None:
        """Record the key of a stage that is new, was loaded, or was just removed. Call this for its parent first."""
        if not stage.key:
            _adopt_released(stage, released_continuations)
        self._by_position[stage.position] = stage.key
        self._withdraw(stage.key)
        if not stage.removed:
            self._in_use.add(stage.key)
            return

        self._in_use.discard(stage.key)
        self._replaceable[stage.key] = stage
        self._hidden.setdefault(self._scope(stage), []).append(stage)
        for lookup in self._lookups(stage):
            self._by_lookup.setdefault(lookup, {})[stage.key] = stage

    def assign(self, stage: Stage, parent: Stage | None) -> Stage | None:
        """Give a new stage its key. Return the removed stage that it replaces, if there is one."""
        former = self._find_former(stage)
        if former is not None:
            self._withdraw(former.key)
            stage.key, stage.completions = former.key, former.completions
            stage.resets, stage.restarted_from = former.resets, former.restarted_from
            stage.earlier_decisions = former.earlier_decisions
        else:
            if (step := stage.step) is not None and parent is not None:
                prefix = key_prefix(parent, step.continuation or 0, step.kind)
                stage.key = step_identity.stage_key(prefix, step.target, step.place)
            else:
                stage.key = digest(repr((self._scope(stage), stage.name, 0)))
            # After a deploy, a new step can have the same place in the code as a step that is already recorded.
            while stage.key in self._in_use or stage.key in self._replaceable:
                stage.key = digest(stage.key)

        self._in_use.add(stage.key)
        return former

    def has_removed_steps(self, workflow: Stage) -> bool:
        """Return whether a new step of this workflow might take over a key, or find its own key taken."""
        return workflow.key in self._hidden

    def replaceable_below(self, workflow: Stage) -> Iterator[Stage]:
        """Yield the workflow's removed steps, and their descendants, that no new stage has replaced yet."""
        unvisited, seen = [workflow.key], {workflow.key}
        while unvisited:
            for stage in self._hidden.get(unvisited.pop(), ()):
                if self._replaceable.get(stage.key) is stage:
                    yield stage
                if stage.key not in seen:
                    seen.add(stage.key)
                    unvisited.append(stage.key)

    def forget_continuation(self, workflow: Stage, continuation: int) -> Iterator[Stage]:
        """Forget and yield the removed steps, and their descendants, of this continuation and earlier ones.

        `continuation` is how often the workflow had continued as new when it asked for a step.
        """
        hidden = self._hidden.pop(workflow.key, [])
        unvisited = []
        for stage in hidden:
            # A restarted workflow counts its continuations from 0 again. It will need the removed steps of later
            # continuations when it reaches them.
            if stage.step is not None and (stage.step.continuation or 0) > continuation:
                self._hidden.setdefault(workflow.key, []).append(stage)
            else:
                unvisited.append(stage)

        forgotten = []
        while unvisited:
            forgotten.append(stage := unvisited.pop())
            self._withdraw(stage.key)
            unvisited += self._hidden.pop(stage.key, [])
        for stage in forgotten:
            del self._by_position[stage.position]
            yield stage

    def _find_former(self, stage: Stage) -> Stage | None:
        """Return the removed stage that a new stage replaces, if any.

        A match on the input is preferred to a match on the place alone, because tasks that read from a shared queue
        may each get a different item when the code runs again.
        """
        if not self._replaceable:
            return None

        by_place, *others = self._lookups(stage)
        # Steps that the first release stored have no place. The last lookup matches them by target, oldest first.
        for lookup in (*others, by_place, (*by_place[:-1], "")) if stage.step else (by_place,):
            if found := self._by_lookup.get(lookup):
                return next(iter(found.values()))
        return None

    def _lookups(self, stage: Stage) -> list[_Lookup]:
        """Return the tuples that identify a stage: by its place in the code, by place and input, and by input alone.

        A stage that is not a step has only one tuple, with its name.
        """
        step = stage.step
        if step is None:
            return [(self._scope(stage), stage.name)]

        target = (self._scope(stage), step.continuation, step.kind, step.target)
        return [
            (*target, step.place),
            (*target, step.place, step.input_digest),
            (*target, None, step.input_digest),
        ]

    def _scope(self, stage: Stage) -> str:
        """Return the key of the stage's parent if the stage is in a workflow, or else an empty string.

        Outside workflows a stage's name identifies it, whichever stage appends it.
        """
        return (
            self._by_position.get(stage.parent, "") if stage.in_workflow and stage.parent is not None else ""
        )

    def _withdraw(self, key: str) -> None:
        """Stop offering this key to new stages."""
        if (former := self._replaceable.pop(key, None)) is not None:
            for lookup in self._lookups(former):
                found = self._by_lookup.get(lookup, {})
                found.pop(key, None)
                if not found:
                    self._by_lookup.pop(lookup, None)


def _adopt_released(stage: Stage, released_continuations: int) -> None:
    """Give a stage that the first release stored the key that it had in that release.

    That key came from the stage's name, and from how often any workflow in the run had continued as new.
    """
    stage.key = f"{digest(stage.name)}-{stage.released_continuations}"
    if stage.step is not None:
        # A step that was removed before the run last continued as new must never pass its key on. It gets the
        # continuation -1, which no new step has.
        stage.step.continuation = (
            -1 if stage.removed and stage.released_continuations != released_continuations else 0
        )

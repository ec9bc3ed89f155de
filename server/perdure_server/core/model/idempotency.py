"""Gives each stage its idempotency key.

A pipeline's stage is known by its name. A workflow's step is known by its parent, its target and its place
in the parent's code, which the worker reports. No key depends on the order in which the server saw things,
so a run that is restored from a backup gives its stages the same keys again.

A retry or a rerun removes stages, and the code may then add them again. A removed stage therefore stays as a
hidden row, and the stage that replaces it takes over its key. The key changes only if the removed stage had
completed, because its effect is then meant to happen again.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from perdure_server.core.model.run import Run
    from perdure_server.core.model.stage import Stage

_Lookup = tuple[object, ...]


def key_of(run: Run, stage: Stage) -> str:
    return f"{run.id}-{stage.key}-{stage.completions}"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]


class Keys:
    """The keys of one run's stages, and the removed stages whose keys are still to be taken over."""

    def __init__(self) -> None:
        # Of every stage that has a row, hidden ones too.
        self._by_position: dict[int, str] = {}
        self._in_use: set[str] = set()
        # The removed stages that nothing has replaced: by key, and by each way in which they are looked up.
        self._replaceable: dict[str, Stage] = {}
        self._by_lookup: dict[_Lookup, dict[str, Stage]] = {}
        # By the key of their parent: all removed stages, replaced or not.
        self._hidden: dict[str, list[Stage]] = {}

    def index(self, stage: Stage, released_continuations: int) -> None:
        """Take in a stage that is new, was read from its row, or has just been removed. Parents come first."""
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
            stage.key, stage.completions, stage.resets = former.key, former.completions, former.resets
        else:
            resets = parent.resets if parent is not None and stage.in_workflow else 0
            stage.key = digest(repr((*self._lookups(stage)[0], resets)))
            # Changed code can give a new step the place that a recorded step has.
            while stage.key in self._in_use:
                stage.key = digest(stage.key)

        self._in_use.add(stage.key)
        return former

    def forget_continuation(self, workflow: Stage, continuation: int) -> Iterator[Stage]:
        """Forget the removed steps of a workflow's present continuation, and all under them, and yield them."""
        hidden = self._hidden.pop(workflow.key, [])
        unvisited = []
        for stage in hidden:
            # A workflow that replaces another may have yet to reach the continuation that the other was in.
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
        """The input counts for more than the place, since tasks that share a queue trade places."""
        if not self._replaceable:
            return None

        by_place, *others = self._lookups(stage)
        # A step that the first release stored has no place, so those of one target are taken in order.
        for lookup in (*others, by_place, (*by_place[:-1], "")) if stage.step else (by_place,):
            if found := self._by_lookup.get(lookup):
                return next(iter(found.values()))
        return None

    def _lookups(self, stage: Stage) -> list[_Lookup]:
        """By its place, which also makes its key; then by place and input; then by input alone."""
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
        """Outside workflows, a name is enough, whichever stage appends it."""
        return (
            self._by_position.get(stage.parent, "") if stage.in_workflow and stage.parent is not None else ""
        )

    def _withdraw(self, key: str) -> None:
        if (former := self._replaceable.pop(key, None)) is not None:
            for lookup in self._lookups(former):
                found = self._by_lookup.get(lookup, {})
                found.pop(key, None)
                if not found:
                    self._by_lookup.pop(lookup, None)


def _adopt_released(stage: Stage, released_continuations: int) -> None:
    """The first release made a key from the stage's name, and from how often any workflow had continued as new."""
    stage.key = f"{digest(stage.name)}-{stage.released_continuations}"
    if stage.step is not None:
        # A step that was removed before the last continuation is over, and no new step replaces it.
        stage.step.continuation = (
            -1 if stage.removed and stage.released_continuations != released_continuations else 0
        )

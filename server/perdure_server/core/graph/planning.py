"""Validates new stages and works out what each of them waits for.

Nothing here changes a run, so a request that is refused leaves no trace. `progress.add` adds the planned stages.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from perdure._shared import limits, validation
from perdure._shared.errors import InvalidRequest
from perdure._shared.truncation import quoted
from perdure.v1 import pipeline_pb2
from perdure.v1.workflow_pb2 import STEP_KIND_REQUEST
from perdure_server.core.graph import specs
from perdure_server.core.graph.specs import Spec
from perdure_server.core.model.kind import Kind
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import STAGE_BYTES, Stage
from perdure_server.core.model.workflow import Step

_NAMES_SHOWN = 10


@dataclass(slots=True)
class Planned:
    """A valid definition, and the place that it will take in its run."""

    spec: Spec
    # For a step, this is the definition's name with a suffix that makes it unique.
    name: str
    kind: Kind
    input_json: str
    position: int
    run_if_failed: bool
    waits_for: Sequence[int] = ()
    # Set only for a spawned stage.
    fingerprint: str | None = None
    # Set only for a workflow's step.
    step: Step | None = None
    # Set by `progress.add`: the removed stage whose idempotency key the new stage took over, if any.
    former: Stage | None = None


def plan(
    run: Run,
    messages: Sequence[pipeline_pb2.Stage],
    parent: Stage | None = None,
    *,
    parent_ends: bool = False,
) -> list[Planned]:
    """Plan stages that follow the existing children of `parent`, or the run's top-level stages if it is None.

    `parent_ends` says that the parent ends in this same decision, so that the new stages may depend on it.
    """
    validation.check_count(run.stage_count + len(messages), limits.STAGES, "stages in the run")

    planned: dict[str, Planned] = {}
    for index, message in enumerate(messages):
        data, input_json = specs.without_input(message)
        new = checked(specs.read(data), input_json, run, index)
        if new.kind.step_kind == STEP_KIND_REQUEST:
            raise InvalidRequest(
                f"stage {quoted(new.spec.name)}: only a workflow's step can have a run_request"
            )
        if new.spec.name in planned or new.spec.name in run.by_name:
            raise InvalidRequest(f"stage {quoted(new.spec.name)}: the name is already taken in this run")
        planned[new.spec.name] = new

    # A stage with no `depends_on` waits for all its earlier siblings. It needs edges only to the previous sibling
    # without `depends_on` and to the siblings after that one, which already waits for the rest. This keeps the number
    # of edges linear.
    ordered = list(planned.values())
    uncovered = (
        _uncovered_siblings(run, parent) if any(new.spec.depends_on is None for new in ordered) else []
    )
    for new in ordered:
        if new.spec.depends_on is None:
            new.waits_for, uncovered = uncovered, []
        elif new.spec.depends_on:
            new.waits_for = _resolve(run, new.spec, planned, parent, parent_ends)
        uncovered.append(new.position)

    check_run_size(run, ordered)
    if any(new.spec.depends_on for new in ordered):
        _refuse_cycle_among(ordered)
        if parent is not None:
            _refuse_cycle_through(run, parent, ordered)
    return ordered


def checked(spec: Spec, input_json: str, run: Run, index: int) -> Planned:
    """Validate the new stage at this index in a request, and return its plan, with no dependencies yet."""
    try:
        spec.check(input_json)
    except InvalidRequest as error:
        which = quoted(spec.name) if spec.name else f"at index {index}"
        raise InvalidRequest(f"stage {which}: {error}") from None
    return Planned(
        spec,
        spec.name,
        spec.kind(*spec.initial_state),
        input_json,
        run.next_position + index,
        spec.run_if_failed,
    )


def check_run_size(run: Run, planned: Sequence[Planned], spare: int = 0) -> None:
    """Raise `TooLarge` if these stages would take the run more than `spare` bytes over its size limit."""
    size = run.stage_bytes + sum([STAGE_BYTES + len(new.spec.data) for new in planned])
    validation.check_size(size, limits.RUN_BYTES + spare, "the run, with its stages' definitions and errors,")


def _uncovered_siblings(run: Run, parent: Stage | None) -> list[int]:
    """Return the positions of the parent's last child without `depends_on`, and of all its later children."""
    positions = []
    for sibling in run.at(reversed(run.children_of(parent))):
        positions.append(sibling.position)
        if sibling.in_sequence:
            break
    return positions[::-1]


def _resolve(
    run: Run, spec: Spec, planned: dict[str, Planned], parent: Stage | None, parent_ends: bool
) -> list[int]:
    """Return the positions of the stages that a definition names in `depends_on`."""
    positions = []
    for name in spec.depends_on or ():
        if name in planned:
            positions.append(planned[name].position)
            continue

        other = run.by_name.get(name)
        if other is None:
            raise InvalidRequest(f"stage {quoted(spec.name)}: depends_on names no stage {quoted(name)}")

        if parent is not None and other.parent != parent.position:
            if not (other.status.is_terminal or (other is parent and parent_ends)):
                raise InvalidRequest(
                    f"stage {quoted(spec.name)}: depends_on names {quoted(name)}, which has not ended; "
                    "appended stages may depend only on each other and on ended stages"
                )
            # An ancestor counts as finished (`settled`) only once its descendants have ended, so an edge to it would
            # deadlock. The edge is left out, since the ancestor itself has ended or is about to.
            if not other.settled and run.descends_from(parent, other):
                continue
        positions.append(other.position)
    return positions


def _refuse_cycle_among(planned: list[Planned]) -> None:
    if all(position < new.position for new in planned for position in new.waits_for):
        return

    try:
        TopologicalSorter({new.position: new.waits_for for new in planned}).prepare()
    except CycleError as error:
        spec_at = {new.position: new.spec for new in planned}
        cycle = [spec_at[position] for position in reversed(error.args[1])]

        shown = " -> ".join(quoted(spec.name) for spec in cycle[:_NAMES_SHOWN])
        if len(cycle) > _NAMES_SHOWN:
            shown += " -> ..."
        if implicit := next((spec for spec in cycle if spec.depends_on is None), None):
            shown += f" ({quoted(implicit.name)} has no depends_on, so it waits for every stage before it)"
        raise InvalidRequest(f"depends_on makes a cycle: {shown}") from None


def _refuse_cycle_through(run: Run, parent: Stage, planned: list[Planned]) -> None:
    """Refuse a dependency on a stage that is itself waiting for `parent`, directly or not.

    A stage that has ended can still be waiting for its children, and they may depend on `parent`. After a skip, even a
    stage that has wholly finished can depend on `parent`, and a rerun would make that stage wait again.
    """
    seen: set[int] = set()
    for new in planned:
        existing = run.at(position for position in new.waits_for if position < run.next_position)
        unvisited = [other for other in existing if other.parent != parent.position]
        while unvisited:
            stage = unvisited.pop()
            if stage is parent:
                raise InvalidRequest(
                    f"stage {quoted(new.spec.name)}: depends_on makes a cycle, "
                    f"through a stage that is itself waiting for {quoted(parent.name)}"
                )
            if (run.has_skipped or not stage.settled) and stage.position not in seen:
                seen.add(stage.position)
                unvisited += [*run.at(stage.waits_for), *run.at(stage.children)]

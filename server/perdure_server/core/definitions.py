"""Checks stage definitions and works out what each waits for. Nothing here changes a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from perdure import _limits as limits
from perdure._errors import InvalidRequest
from perdure._limits import quoted
from perdure.v1 import pipeline_pb2
from perdure_server.core.model import Run, Stage

_NAMES_SHOWN = 10
_FOR_HANDLERS = {
    "handler": "handler",
    "input_json": "input",
    "timeout_seconds": "a stage's timeout (the wait has its own)",
    "progress_timeout_seconds": "progress_timeout",
    "retry": "retry",
    "poll": "poll",
    "event": "event",
}


@dataclass(slots=True)
class Planned:
    """A valid definition, and the place that it will take in its run."""

    spec: pipeline_pb2.Stage
    position: int
    waits_for: list[int]


def plan(
    run: Run, specs: Sequence[pipeline_pb2.Stage], parent: Stage | None = None, *, parent_ends: bool = False
) -> list[Planned]:
    """Place `specs` after the stages that `parent` has appended so far, or else at the run's end."""
    limits.check_count(run.stage_count + len(specs), limits.STAGES, "stages in the run")

    planned: dict[str, Planned] = {}
    for index, spec in enumerate(specs):
        _check(spec, index)
        if spec.name in planned or spec.name in run.by_name:
            raise InvalidRequest(f"stage {quoted(spec.name)}: the name is already taken in this run")
        planned[spec.name] = Planned(spec, run.next_position + index, [])

    # A stage in sequence waits for all before it, but the previous one in sequence stands for all
    # before *that*. So the edges of a whole run are no more than its stages.
    uncovered = _uncovered_siblings(run, parent) if any(map(in_sequence, specs)) else []
    for new in planned.values():
        if in_sequence(new.spec):
            new.waits_for, uncovered = uncovered, []
        else:
            new.waits_for = _resolve(run, new.spec, planned, parent, parent_ends)
        uncovered.append(new.position)

    ordered = list(planned.values())
    _refuse_cycle_among(ordered)
    if parent is not None:
        _refuse_cycle_through(run, parent, ordered)
    return ordered


def in_sequence(spec: pipeline_pb2.Stage) -> bool:
    return not spec.HasField("depends_on")


def dependency_names(spec: pipeline_pb2.Stage) -> list[str]:
    return list(dict.fromkeys(value.string_value for value in spec.depends_on.values))


def _check(spec: pipeline_pb2.Stage, index: int) -> None:
    try:
        limits.check_name(spec.name, "name")
        if kind := spec.WhichOneof("wait"):
            _check_wait(spec, kind)
        else:
            limits.check_name(spec.handler, "handler")
            limits.check_attempt_options(spec)
        limits.check_labels(spec.labels)
        if spec.input_json:
            if spec.event:
                raise InvalidRequest("input: an event takes none")
            limits.check_json(spec.input_json, "input")
        if not all(value.HasField("string_value") for value in spec.depends_on.values):
            raise InvalidRequest("depends_on must hold stage names, as strings")
    except InvalidRequest as error:
        which = quoted(spec.name) if spec.name else f"at index {index}"
        raise InvalidRequest(f"stage {which}: {error}") from None


def _check_wait(spec: pipeline_pb2.Stage, kind: str) -> None:
    for field, _ in spec.ListFields():
        if field.name in _FOR_HANDLERS:
            raise InvalidRequest(f"{_FOR_HANDLERS[field.name]} does not go with a built-in wait")

    if kind == "sleep_seconds":
        limits.check_seconds(spec.sleep_seconds, "sleep", zero_allowed=True)
    else:
        check_wait_timeout(getattr(spec, kind))
    if spec.wait_for_signal.signal:
        limits.check_name(spec.wait_for_signal.signal, "signal")


def check_wait_timeout(wait: pipeline_pb2.Approval | pipeline_pb2.SignalWait) -> None:
    if wait.HasField("timeout_seconds"):
        limits.check_seconds(wait.timeout_seconds, "timeout", zero_allowed=True)


def _uncovered_siblings(run: Run, parent: Stage | None) -> list[int]:
    positions = []
    for sibling in run.at(reversed(run.children_of(parent))):
        positions.append(sibling.position)
        if sibling.in_sequence:
            break
    return positions[::-1]


def _resolve(
    run: Run, spec: pipeline_pb2.Stage, planned: dict[str, Planned], parent: Stage | None, parent_ends: bool
) -> list[int]:
    positions = []
    for name in dependency_names(spec):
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
            # An ancestor settles only after this stage, and its own end is all that can be asked of it.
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
        specs = {new.position: new.spec for new in planned}
        cycle = [specs[position] for position in reversed(error.args[1])]

        shown = " -> ".join(quoted(spec.name) for spec in cycle[:_NAMES_SHOWN])
        if len(cycle) > _NAMES_SHOWN:
            shown += " -> ..."
        if implicit := next(filter(in_sequence, cycle), None):
            shown += f" ({quoted(implicit.name)} has no depends_on, so it waits for every stage before it)"
        raise InvalidRequest(f"depends_on makes a cycle: {shown}") from None


def _refuse_cycle_through(run: Run, parent: Stage, planned: list[Planned]) -> None:
    """An ended stage can still be waiting for its appends, and those for `parent`.

    After a skip even a settled stage can come after `parent`, and a rerun would make it wait again.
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

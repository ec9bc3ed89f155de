"""Reads what the dashboard's page for one run shows: what blocks the run, its graph, and a page of its stages.

The work is bounded however many stages the run has. The stages are divided into windows of `STAGES_PER_WINDOW`, and
the graph and the tree are computed only for the window that contains the page.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa

from perdure._shared import limits, validation
from perdure._shared.enums import RunStatus, StageStatus
from perdure.v1 import run_pb2
from perdure.v1 import run_service_pb2 as wire
from perdure.v1.outline_service_pb2 import SuggestedAction
from perdure_server.core.model.route import Route
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.payloads import Payload
from perdure_server.masking.masker import Masker
from perdure_server.store import tables
from perdure_server.store.queries import payload_reads
from perdure_server.views import stage_rows
from perdure_server.views.reader import ViewReader
from perdure_server.views.runs import (
    agent_usage,
    graph_groups,
    related_runs,
    run_views,
    signals,
    stage_views,
)
from perdure_server.views.streams.tail import StreamTail, read_tail
from perdure_server.views.waiting import actions, blockers

ROWS_PER_PAGE = 50
# This must be a multiple of `ROWS_PER_PAGE`, so that no page spans two windows.
STAGES_PER_WINDOW = 2_000
# A result must be masked whole, so a larger one is not read at every update of the page.
_RESULT_BYTES = 128 * limits.KIB

_column = tables.stages.c


class StageFilter(NamedTuple):
    """Which stages to list. With no `status`, `name_part` or `node_of`, all stages are listed as a tree."""

    run_id: str
    offset: int = 0
    status: StageStatus | None = None
    name_part: str = ""
    # List the stages that share a node of the graph with the stage at this position.
    node_of: int | None = None
    # The stream whose end is shown, if not the default one.
    stream: str = ""


class StageRow(NamedTuple):
    depth: int
    stage: run_pb2.StageView


class BlockerView(NamedTuple):
    stage: run_pb2.StageView
    actions: list[SuggestedAction]


class RunResult(NamedTuple):
    """The result of a completed run, which is the output of the stage at `position`."""

    position: int
    size: int
    # None if the result is too large for the page.
    text: str | None


@dataclass(frozen=True)
class RunPage:
    overview: wire.GetRunResponse
    result: RunResult | None
    signals: list[signals.ListedSignal]
    counts: dict[StageStatus, int]
    run_actions: list[SuggestedAction]
    blockers: list[BlockerView]
    unserved: Sequence[Route]
    model_calls: dict[int, agent_usage.ModelCall]
    graph: list[graph_groups.Column]
    # The number of stages that come before the window that the graph shows.
    graph_offset: int
    rows: list[StageRow]
    row_count: int
    place: related_runs.PlaceInQueue
    # The first few runs that the run's steps are waiting for, and the run that each row's step has asked, by position.
    awaited: list[str]
    asked: dict[int, str]
    rerun_refusal: str | None
    # The end of one of the run's streams, if it has any.
    tail: StreamTail | None


def read_run_page(reader: ViewReader, stage_filter: StageFilter) -> RunPage:
    run = reader.run(stage_filter.run_id)
    masker = Masker.of_run(reader.connection, run.id)
    by_status = stage_rows.count_by_status(reader, run)
    counts = {status: by_status[status].total for status in StageStatus if status in by_status}

    is_tree = stage_filter.node_of is None and not stage_filter.status and not stage_filter.name_part
    among_all = (
        stage_filter.offset
        if is_tree
        else _count(reader, run, _column.position < (stage_filter.node_of or 0))
    )
    graph_offset = among_all - among_all % STAGES_PER_WINDOW
    window = _read_window(reader, run, graph_offset)
    graph = graph_groups.group_stages(window)

    if is_tree:
        listed, row_count = (
            _page_of_tree(window, graph, stage_filter.offset - graph_offset),
            sum(counts.values()),
        )
    else:
        found, row_count = _filtered_page(reader, run, stage_filter, window, graph)
        listed = [(0, position) for position in found]

    views = stage_views.without_payloads(reader, run, [position for _, position in listed], masker)
    blocking = blockers.find(reader, run, by_status)
    return RunPage(
        overview=run_views.overview(reader, run, masker),
        result=_result(reader, run, masker),
        signals=signals.listed(reader, run, masker),
        counts=counts,
        run_actions=blocking.run_actions,
        blockers=_blocker_views(reader, run, blocking.stages, masker),
        unserved=blocking.unserved,
        model_calls=agent_usage.model_calls(reader, run),
        graph=graph,
        graph_offset=graph_offset,
        rows=[StageRow(depth, view) for (depth, _), view in zip(listed, views, strict=True)],
        row_count=row_count,
        place=related_runs.place_in_queue(reader, run),
        awaited=related_runs.first_awaited(reader, run, by_status),
        asked=related_runs.asked_by(reader, run, [view.position for view in views if not view.handler]),
        rerun_refusal=actions.rerun_refusal(reader, run),
        tail=read_tail(reader, run, stage_filter.stream) if run.last_offset else None,
    )


def _result(reader: ViewReader, run: Run, masker: Masker) -> RunResult | None:
    if run.status is not RunStatus.COMPLETED:
        return None
    size = stage_rows.at_position(reader, run, run.result_position).output_size
    if size > _RESULT_BYTES:
        return RunResult(run.result_position, size, None)
    key = (run.id, run.result_position, Payload.OUTPUT.value)
    text = payload_reads.payloads(reader.connection, [key])[key] if size else "null"
    return RunResult(run.result_position, size, masker.json(text))


def _blocker_views(
    reader: ViewReader, run: Run, found: list[blockers.Blocker], masker: Masker
) -> list[BlockerView]:
    views = stage_views.without_payloads(reader, run, [blocker.position for blocker in found], masker)
    return [BlockerView(view, blocker.actions) for view, blocker in zip(views, found, strict=True)]


def _read_window(reader: ViewReader, run: Run, offset: int) -> list[Stage]:
    """Read a window of stages, without their large fields and without dependencies on stages outside the window."""
    # Map each position to itself, so that all edges to a stage share one int object, which saves memory.
    positions = {each: each for each in stage_rows.positions(reader, run, STAGES_PER_WINDOW, offset=offset)}
    in_part = _column.position <= max(positions, default=-1)

    window = []
    for stage in stage_rows.each(reader, run, in_part, first=min(positions, default=0)):
        stage.waits_for = [positions[each] for each in stage.waits_for if each in positions]
        window.append(stage_rows.without_large_fields(stage))
    return window


def _page_of_tree(window: list[Stage], graph: list[graph_groups.Column], first: int) -> list[tuple[int, int]]:
    """Return the depth and position of each stage on a page of the tree, with children under their parent.

    If the page begins among the children of a stage, that stage is repeated at the top.
    """
    by_position = {stage.position: stage for stage in window}
    children = defaultdict(list)
    for stage in window:
        children[stage.parent if stage.parent in by_position else None].append(stage)

    # A pipeline may declare a stage before its dependency. Sort the top level by graph column, so that the
    # dependency is shown first.
    columns = {
        each.position: index for index, column in enumerate(graph) for node in column for each in node.members
    }
    children[None].sort(key=lambda stage: columns[stage.position] if stage.parent is None else -1)

    tree = []
    unvisited = [(int(stage.parent is not None), stage) for stage in reversed(children[None])]
    while unvisited:
        depth, stage = unvisited.pop()
        tree.append((depth, stage))
        unvisited += [(depth + 1, child) for child in reversed(children[stage.position])]

    page = tree[first : first + ROWS_PER_PAGE]
    listed = [(depth, stage.position) for depth, stage in page]
    if page and (parent := page[0][1].parent) is not None:
        return [(page[0][0] - 1, parent), *listed]
    return listed


def _filtered_page(
    reader: ViewReader,
    run: Run,
    stage_filter: StageFilter,
    window: list[Stage],
    graph: list[graph_groups.Column],
) -> tuple[Sequence[int], int]:
    """Return the positions of one page of the stages that match the filter, and the total number that match."""
    if stage_filter.node_of is not None:
        nodes = ({member.position for member in node.members} for column in graph for node in column)
        positions = next((each for each in nodes if stage_filter.node_of in each), set())
        members = [stage.position for stage in window if stage.position in positions]
        return members[stage_filter.offset : stage_filter.offset + ROWS_PER_PAGE], len(members)

    validation.check_text(stage_filter.name_part, "the name to find")
    conditions = (
        [_column.name.icontains(stage_filter.name_part, autoescape=True)] if stage_filter.name_part else []
    )
    conditions += [_column.status == stage_filter.status.value] if stage_filter.status else []
    found = stage_rows.positions(reader, run, ROWS_PER_PAGE, *conditions, offset=stage_filter.offset)
    return found, _count(reader, run, *conditions)


def _count(reader: ViewReader, run: Run, *conditions: sa.ColumnElement[bool]) -> int:
    return (
        reader.connection.scalar(sa.select(sa.func.count()).where(stage_rows.present_in(run), *conditions))
        or 0
    )

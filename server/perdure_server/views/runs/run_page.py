"""A run to browse: what holds it up, its graph, and a page of its stages, however many it has."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa

from perdure._shared import validation
from perdure._shared.enums import StageStatus
from perdure.v1 import run_pb2
from perdure.v1 import run_service_pb2 as wire
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.store import tables
from perdure_server.views import stage_rows
from perdure_server.views.masking.masker import Masker
from perdure_server.views.reader import Look
from perdure_server.views.runs import (
    agent_usage,
    graph_groups,
    outline_selection,
    run_views,
    signals,
    stage_views,
)
from perdure_server.views.runs.blockers import Lead, leads

ROWS_PER_PAGE = 50
# A whole number of pages. The graph and the nesting are worked out for one part at a time.
STAGES_PER_PART = 2_000
_MOST_UNSERVED = 20

_column = tables.stages.c


class Choice(NamedTuple):
    """Which stages to list: all as a tree, those that match, or those of the node that has a position."""

    run_id: str
    offset: int = 0
    status: StageStatus | None = None
    name_part: str = ""
    beside: int | None = None


class Row(NamedTuple):
    depth: int
    stage: run_pb2.StageView


@dataclass(frozen=True)
class Survey:
    head: wire.GetRunResponse
    signals: list[signals.Listed]
    counts: dict[StageStatus, int]
    leads: list[Lead]
    unserved: list[str]
    turns: dict[int, agent_usage.Turn]
    graph: list[graph_groups.Column]
    # The offset of the part that the graph shows.
    graph_offset: int
    rows: list[Row]
    row_count: int


def survey(look: Look, choice: Choice) -> Survey:
    run = look.run(choice.run_id)
    masker = Masker.of_run(look.connection, run.id)
    counts = {status: tally.total for status, tally in outline_selection.tallies(look, run).items()}

    is_tree = choice.beside is None and not choice.status and not choice.name_part
    among_all = choice.offset if is_tree else _count(look, run, _column.position < (choice.beside or 0))
    graph_offset = among_all - among_all % STAGES_PER_PART
    part = _part(look, run, graph_offset)
    graph = graph_groups.fold(part)

    if is_tree:
        listed, row_count = (
            _page_of_tree(part, graph, choice.offset - graph_offset),
            sum(counts.values()),
        )
    else:
        found, row_count = _chosen(look, run, choice, part, graph)
        listed = [(0, position) for position in found]

    views = stage_views.briefly(look, run, [position for _, position in listed], masker)
    return Survey(
        head=run_views.head(look, run, masker),
        signals=signals.listed(look, run, masker),
        counts={status: counts[status] for status in StageStatus if status in counts},
        leads=leads(look, run, counts, masker),
        unserved=_unserved(look, run) if StageStatus.READY in counts else [],
        turns=agent_usage.turns(look, run),
        graph=graph,
        graph_offset=graph_offset,
        rows=[Row(depth, view) for (depth, _), view in zip(listed, views, strict=True)],
        row_count=row_count,
    )


def _part(look: Look, run: Run, offset: int) -> list[Stage]:
    """The stages of one part, with only what the graph needs: no texts, and no edges that leave the part."""
    # Every edge to a stage shares the one number that is kept here.
    positions = {each: each for each in stage_rows.positions(look, run, STAGES_PER_PART, offset=offset)}
    in_part = _column.position <= max(positions, default=-1)

    part = []
    for stage in stage_rows.each(look, run, in_part, first=min(positions, default=0)):
        stage.waits_for = [positions[each] for each in stage.waits_for if each in positions]
        part.append(stage_rows.without_texts(stage))
    return part


def _unserved(look: Look, run: Run) -> list[str]:
    """The first few handlers that READY stages ask for in vain."""
    query = sa.select(_column.handler).where(
        stage_rows.present_in(run), _column.ready_at.is_not(None), _column.handler.not_in(list(look.served))
    )
    return list(look.connection.scalars(query.distinct().order_by(_column.handler).limit(_MOST_UNSERVED)))


def _page_of_tree(part: list[Stage], graph: list[graph_groups.Column], first: int) -> list[tuple[int, int]]:
    """Each stage's depth and position, under its parent. A page that begins among children repeats their parent."""
    by_position = {stage.position: stage for stage in part}
    children = defaultdict(list)
    for stage in part:
        children[stage.parent if stage.parent in by_position else None].append(stage)

    # A stage may be listed before one that it depends on, but is shown after it.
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


def _chosen(
    look: Look, run: Run, choice: Choice, part: list[Stage], graph: list[graph_groups.Column]
) -> tuple[Sequence[int], int]:
    """The positions of a page of the stages, and how many there are."""
    if choice.beside is not None:
        nodes = ({member.position for member in node.members} for column in graph for node in column)
        positions = next((each for each in nodes if choice.beside in each), set())
        members = [stage.position for stage in part if stage.position in positions]
        return members[choice.offset : choice.offset + ROWS_PER_PAGE], len(members)

    validation.check_text(choice.name_part, "the name to find")
    conditions = [_column.name.icontains(choice.name_part, autoescape=True)] if choice.name_part else []
    conditions += [_column.status == choice.status.value] if choice.status else []
    found = stage_rows.positions(look, run, ROWS_PER_PAGE, *conditions, offset=choice.offset)
    return found, _count(look, run, *conditions)


def _count(look: Look, run: Run, *conditions: sa.ColumnElement[bool]) -> int:
    return (
        look.connection.scalar(sa.select(sa.func.count()).where(stage_rows.present_in(run), *conditions)) or 0
    )

"""Reduces a run's stages to a graph that is small enough to read.

The graph is a list of columns, one for each depth of dependency. A node stands for one stage, or for a group of
similar stages. web/dashboard/drawing/graph.py turns the columns into coordinates.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from itertools import groupby
from typing import NamedTuple

from perdure._shared.enums import StageStatus
from perdure_server.core.model.stage import Stage

_MOST_UNGROUPED = 40
_MOST_ROWS = 24
_MOST_COLUMNS = 30
_DIGITS = re.compile("#?[0-9]+")


class Member(NamedTuple):
    position: int
    name: str
    handler: str
    status: StageStatus
    # If the stage is a step of a child workflow, that child's name.
    inside: str = ""


@dataclass(eq=False)
class Node:
    members: list[Member]
    # The nodes that this node directly follows. An edge that other edges imply is left out.
    after: list["Node"] = field(default_factory=list)

    @property
    def counts(self) -> Counter[StageStatus]:
        return Counter(member.status for member in self.members)


Column = list[Node]
# A stage's position, or a junction that is not drawn. A junction links n stages to m stages with n + m edges
# instead of n * m.
Vertex = int | tuple[str, int]

# Keys to group stages by, from the finest to the coarsest. Each column uses the first key that leaves it with
# at most `_MOST_ROWS` nodes.
_GROUP_KEYS: list[Callable[[Member], Hashable]] = [
    lambda member: member.position,
    lambda member: (member.handler, _DIGITS.sub("", member.name)),
    lambda member: (member.handler, re.split(r"[\W_0-9]", member.name, maxsplit=1)[0]),
    lambda member: member.handler,
    lambda member: None,
]


def group_stages(stages: Sequence[Stage]) -> list[Column]:
    """Return the columns of the graph. `stages` is in order of position, and may be only a part of the run."""
    prerequisites = _prerequisites(stages)
    order = list(TopologicalSorter(prerequisites).static_order())

    depths = _depths(order, prerequisites)

    step_names: dict[int | None, str] = {stage.position: stage.name for stage in stages if stage.step}
    levels = defaultdict(list)
    for stage in stages:
        inside = step_names.get(stage.parent, "") if stage.step else ""
        levels[depths[stage.position]].append(
            Member(stage.position, stage.name, stage.handler, stage.status, inside)
        )

    group_keys = _GROUP_KEYS if len(stages) <= _MOST_UNGROUPED else _GROUP_KEYS[1:]
    columns = _limit_columns([_grouped(levels[depth], group_keys) for depth in sorted(levels)])
    _connect(columns, order, prerequisites)
    return columns


def _prerequisites(stages: Sequence[Stage]) -> dict[Vertex, list[Vertex]]:
    parent_of = {stage.position: stage.parent for stage in stages}
    parents = set(parent_of.values())

    def end(position: int) -> Vertex:
        return ("end of", position) if position in parents else position

    prerequisites: dict[Vertex, list[Vertex]] = {}
    for stage in stages:
        # For an appended stage, keep only the edges from its siblings. Any other stage that it depends on had
        # ended before it was appended, and an edge from there could form a cycle.
        prerequisites[stage.position] = [
            end(position)
            for position in stage.waits_for
            if position in parent_of and stage.parent in (None, parent_of[position])
        ]
        if stage.parent is not None and stage.parent in parent_of:
            prerequisites[stage.position].append(stage.parent)
            prerequisites.setdefault(end(stage.parent), []).append(end(stage.position))

    for seen, asked in _step_batches(stages):
        prerequisites["asking for", asked[0]] = [end(position) for position in seen]
        for position in asked:
            prerequisites[position].append(("asking for", asked[0]))
    return prerequisites


def _step_batches(stages: Sequence[Stage]) -> Iterator[tuple[list[int], list[int]]]:
    """Yield two lists of positions for each batch of steps that a workflow started together.

    The first list has the steps whose outcomes the code had seen since its previous batch. The second has the steps
    of the batch. A batch that follows no new outcome is left out.
    """
    steps = defaultdict(list)
    for stage in stages:
        if stage.step is not None:
            steps[stage.parent].append((stage.position, stage.step))

    for siblings in steps.values():
        outcomes = sorted(((step.entry, position) for position, step in siblings if step.entry), reverse=True)
        for asked_at, together in groupby(siblings, key=lambda sibling: sibling[1].asked_at):
            seen, asked = [], [position for position, _ in together]
            while outcomes and outcomes[-1][0] <= asked_at:
                seen.append(outcomes.pop()[1])
            if earlier := [position for position in seen if position < asked[0]]:
                yield earlier, asked


def _depths(order: list[Vertex], prerequisites: dict[Vertex, list[Vertex]]) -> dict[Vertex, int]:
    """Return each vertex's column, which is the length of the longest path to it.

    A stage with no prerequisites is placed just before its first dependent instead, which avoids a long edge.
    """
    depths: dict[Vertex, int] = {}
    needed_at: dict[Vertex, int] = {}
    for vertex in order:
        latest = max((depths[each] for each in prerequisites[vertex]), default=-1)
        depths[vertex] = latest + isinstance(vertex, int)
        for each in prerequisites[vertex]:
            if not prerequisites[each]:
                needed_at[each] = min(needed_at.get(each, latest), latest)
    return depths | needed_at


def _grouped(members: list[Member], group_keys: Sequence[Callable[[Member], Hashable]]) -> Column:
    for group_key in group_keys:
        groups = defaultdict(list)
        for member in members:
            groups[bool(member.inside), group_key(member)].append(member)
        if len(groups) <= _MOST_ROWS:
            break
    return [Node(group) for group in groups.values()]


def _limit_columns(columns: list[Column]) -> list[Column]:
    """Shorten a graph that has too many columns.

    In each series of columns with the same statuses, all but the first and the last merge into one node. If the
    graph is still too long, its middle merges into one node.
    """
    if len(columns) <= _MOST_COLUMNS:
        return columns

    shortened = []
    for _, alike in groupby(
        columns, key=lambda column: {status for node in column for status in node.counts}
    ):
        stretch = list(alike)
        shortened += stretch if len(stretch) <= 3 else [stretch[0], _merged(stretch[1:-1]), stretch[-1]]
    if len(shortened) <= _MOST_COLUMNS:
        return shortened

    kept = _MOST_COLUMNS // 2
    return [*shortened[: kept - 1], _merged(shortened[kept - 1 : -kept]), *shortened[-kept:]]


def _merged(columns: Iterable[Column]) -> Column:
    return [Node(sorted(member for column in columns for node in column for member in node.members))]


def _connect(columns: list[Column], order: list[Vertex], prerequisites: dict[Vertex, list[Vertex]]) -> None:
    """Fill in each node's `after`, leaving out implied edges. Sets of nodes are represented as bit masks."""
    nodes = [node for column in columns for node in column]
    index_of = {member.position: index for index, node in enumerate(nodes) for member in node.members}

    direct = [0] * len(nodes)
    nodes_at: dict[Vertex, int] = {}
    for vertex in order:
        before = 0
        for each in prerequisites[vertex]:
            before |= nodes_at[each]
        nodes_at[vertex] = 1 << index_of[vertex] if isinstance(vertex, int) else before
        if isinstance(vertex, int):
            direct[index_of[vertex]] |= before & ~nodes_at[vertex]

    ancestors = [0] * len(nodes)
    for index, node in enumerate(nodes):
        for earlier in reversed(range(index)):
            if (direct[index] & ~ancestors[index]) >> earlier & 1:
                node.after.append(nodes[earlier])
                ancestors[index] |= ancestors[earlier] | 1 << earlier

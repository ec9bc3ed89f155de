"""Folds a run's stages into a graph that is small enough to read: columns of nodes, each one stage or many alike."""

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


@dataclass(eq=False)
class Node:
    members: list[Member]
    # What it comes straight after. Those that this implies are left out.
    after: list["Node"] = field(default_factory=list)

    @property
    def counts(self) -> Counter[StageStatus]:
        return Counter(member.status for member in self.members)


Column = list[Node]
# A stage's position, or a place where many edges meet, so that they need not join every pair.
Vertex = int | tuple[str, int]

# Ever coarser ways to be alike. A column takes the first that leaves it few enough nodes.
_GROUP_KEYS: list[Callable[[Member], Hashable]] = [
    lambda member: member.position,
    lambda member: (member.handler, _DIGITS.sub("", member.name)),
    lambda member: (member.handler, re.split(r"[\W_0-9]", member.name, maxsplit=1)[0]),
    lambda member: member.handler,
    lambda member: None,
]


def group_stages(stages: Sequence[Stage]) -> list[Column]:
    """The stages are in order of position, and may be only a part of their run."""
    prerequisites = _prerequisites(stages)
    order = list(TopologicalSorter(prerequisites).static_order())

    depths = _depths(order, prerequisites)

    levels = defaultdict(list)
    for stage in stages:
        levels[depths[stage.position]].append(Member(stage.position, stage.name, stage.handler, stage.status))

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
        # What an appended stage names outside its siblings had ended before, and an edge to it could close a loop.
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
    """Each time that a workflow asked for steps: the outcomes that it had seen since the last, and those steps."""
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
    """One that waits for nothing stands just before the first that waits for it, which spares a long edge."""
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
            groups[group_key(member)].append(member)
        if len(groups) <= _MOST_ROWS:
            break
    return [Node(group) for group in groups.values()]


def _limit_columns(columns: list[Column]) -> list[Column]:
    """In a long graph, a stretch of columns with the same statuses becomes one node between its first and last."""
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
    """A set of nodes is kept as the bits of a number."""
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

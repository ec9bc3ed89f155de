"""Lays out a run's graph from left to right, with few crossings and no edge through a node.

This is a layered (Sugiyama) layout of the columns that views/runs/graph_groups.py makes. Lengths are pixels.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from os.path import commonprefix
from statistics import fmean

from rich.cells import cell_len, chop_cells

from perdure._shared.enums import StageStatus
from perdure_server.views.runs.graph_groups import Column, Node
from perdure_server.views.waiting import urgency
from perdure_server.web.dashboard.formats import sentence, words

_LINE_CELLS = 24
_CELL_WIDTH = 7.3
_CAPTION_WIDTH = 6.6
_ICON_WIDTH = 20
_LINE_HEIGHT = 16
_PADDING = 12
_COLUMN_GAP = 40
_ROW_GAP = 12
_MARGIN = 8
_SWEEPS = 4

_SHORT_NAMES = {
    StageStatus.WAITING_FOR_APPROVAL: "to approve",
    StageStatus.WAITING_FOR_SIGNAL: "awaiting signal",
    StageStatus.RETRY_SCHEDULED: "to retry",
}


@dataclass(eq=False)
class Box:
    """A node's rectangle or, if `node` is None, the point where an edge crosses a column. `y` is its middle."""

    node: Node | None
    lines: list[str] = field(default_factory=list)
    # A further line, which says whose steps the node's stages are, if they are those of a child workflow.
    owner: str = ""
    before: list["Box"] = field(default_factory=list)
    after: list["Box"] = field(default_factory=list)
    x: float = 0
    y: float = 0
    width: float = 0

    @property
    def height(self) -> int:
        return (len(self.lines) + bool(self.owner) + 1) * _LINE_HEIGHT + _PADDING + 4 if self.node else 0

    @property
    def counts(self) -> list[tuple[StageStatus, int]]:
        """The number of the node's stages in each status, the most urgent status first. The caption names the first."""
        counts = self.node.counts.items() if self.node else ()
        return sorted(counts, key=lambda count: urgency.MOST_URGENT_FIRST.index(count[0]))

    @property
    def caption(self) -> str:
        (status, count), total = self.counts[0], sum(count for _, count in self.counts)
        state = _SHORT_NAMES.get(status) or words(status).lower()
        if total == 1:
            return sentence(state)
        return f"{count:,} {state}" if count == total else f"{count:,} of {total:,} {state}"

    @property
    def text_width(self) -> float:
        widths = [cell_len(line) * _CELL_WIDTH for line in (*self.lines, self.owner)]
        return max(*widths, _ICON_WIDTH + len(self.caption) * _CAPTION_WIDTH) if self.node else 0


class Graph:
    def __init__(self, columns: list[Column]) -> None:
        names = [member.name for column in columns for node in column for member in node.members]
        self.prefix = _shared_prefix(names)
        self._columns = _boxes(columns, self.prefix)
        _reduce_crossings(self._columns)

        left = _MARGIN
        for column in self._columns:
            width = round(max(box.text_width for box in column)) + 2 * _PADDING
            for box in column:
                box.x, box.width = left, width
            left += width + _COLUMN_GAP

        every = [box for column in self._columns for box in column]
        top = min((box.y - box.height / 2 for box in every), default=0) - _MARGIN
        for box in every:
            box.y = round(box.y - top)

        self.boxes = [box for box in every if box.node]
        self.width = max(left - _COLUMN_GAP, 0) + _MARGIN
        self.height = max((box.y + box.height / 2 for box in every), default=0) + _MARGIN

    def edges(self) -> Iterator[tuple[str, bool]]:
        """Yield an SVG path for each segment of an edge, and whether that segment ends at a node."""
        for box in (box for column in self._columns for box in column):
            for earlier in box.before:
                start, bend = earlier.x + earlier.width, box.x - _COLUMN_GAP / 2
                curve = f"M{start} {earlier.y}C{bend} {earlier.y} {bend} {box.y} {box.x - 6} {box.y}"
                yield (f"{curve}h5" if box.node else f"{curve}h{box.width + 6}"), box.node is not None


def _boxes(columns: list[Column], prefix: str) -> list[list[Box]]:
    """Make a box for each node, and an empty box wherever an edge crosses a column.

    The edges that leave one node share their empty boxes, and so are drawn as one line until they branch.
    """
    boxes: list[list[Box]] = [[] for _ in columns]
    tracks: dict[Node, tuple[int, list[Box]]] = {}

    for index, column in enumerate(columns):
        for node in column:
            box = Box(node, _lines(_title(node, prefix)), _owner(node, prefix))
            for earlier in node.after:
                first, track = tracks[earlier]
                while first + len(track) < index:
                    track.append(_joined(track[-1], Box(None)))
                    boxes[first + len(track) - 1].append(track[-1])
                _joined(track[index - first - 1], box)

            boxes[index].append(box)
            tracks[node] = (index, [box])
    return boxes


def _joined(earlier: Box, later: Box) -> Box:
    earlier.after.append(later)
    later.before.append(earlier)
    return later


def _reduce_crossings(columns: list[list[Box]]) -> None:
    """Pass over the columns several times in each direction, to untangle the edges.

    Each pass moves every box towards the boxes that it is joined to in the column just visited.
    """
    for column in columns:
        _place(column, {box: fmean(each.y for each in box.before) if box.before else 0 for box in column})

    for sweep in range(2 * _SWEEPS):
        forwards = sweep % 2 == 1
        for column in columns if forwards else reversed(columns):
            sides = {box: (box.before if forwards else box.after) or [box] for box in column}
            _place(column, {box: fmean(each.y for each in side) for box, side in sides.items()})


def _place(column: list[Box], ideal_y: dict[Box, float]) -> None:
    """Sort the boxes by `ideal_y`, and put each as near to its ideal as it can be without overlapping another."""
    column.sort(key=ideal_y.__getitem__)

    offsets, stacked = [], 0.0
    for box in column:
        offsets.append(stacked + box.height / 2)
        stacked += box.height + _ROW_GAP

    # Boxes that would overlap form a block, which is placed at the mean of their ideal positions.
    blocks: list[list[float]] = []
    for box, offset in zip(column, offsets, strict=True):
        blocks.append([ideal_y[box] - offset])
        while len(blocks) > 1 and fmean(blocks[-2]) > fmean(blocks[-1]):
            blocks[-2:] = [blocks[-2] + blocks[-1]]

    shifts = [shift for block in blocks for shift in [fmean(block)] * len(block)]
    for box, offset, shift in zip(column, offsets, shifts, strict=True):
        box.y = shift + offset


def _shared_prefix(names: list[str]) -> str:
    """Return the prefix that all the names share, to be left out of the boxes. It is empty if the names are short."""
    if len(names) < 2 or max(map(len, names)) <= _LINE_CELLS:
        return ""
    return re.sub(r"[^\W_]*$", "", _common_prefix([name[:-1] for name in names]))


def _common_prefix(texts: list[str]) -> str:
    return commonprefix(texts)  # noqa: RUF071 (they are not paths)


def _title(node: Node, prefix: str) -> str:
    names = [member.name.removeprefix(prefix) for member in node.members]
    if len(names) == 1:
        return names[0]

    shared = re.sub(r"[\W_0-9]+$", "", _common_prefix(names))
    if len(shared) > _LINE_CELLS and (words_first := re.match(r"[\w-]+?(?=[_-][0-9])", shared)):
        return f"{words_first[0]}…"
    return shared if len(shared) > 2 else f"{names[0]} … {names[-1]}"


def _owner(node: Node, prefix: str) -> str:
    owners = {member.inside for member in node.members}
    if "" in owners:
        return ""
    if len(owners) > 1:
        return f"in {len(owners):,} child workflows"
    return f"in {_last_line_of(owners.pop().removeprefix(prefix))}"


def _lines(title: str) -> list[str]:
    """Break a title into at most two lines. A longer title loses its middle or, if it is a path, its start."""
    lines = chop_cells(title, _LINE_CELLS)
    if len(lines) <= 1:
        return lines

    *path, last = re.split(r"(?<=[./:])(?=.)", title)
    if path and len(last) <= _LINE_CELLS:
        return [_last_line_of("".join(path)), last]
    return lines if len(lines) == 2 else [lines[0], _last_line_of(title)]


def _last_line_of(text: str) -> str:
    return (
        text
        if len(chop_cells(text, _LINE_CELLS)) == 1
        else "…" + chop_cells(text[::-1], _LINE_CELLS - 1)[0][::-1]
    )

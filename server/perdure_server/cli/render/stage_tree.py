"""Draws stages as a tree, in which steps and appended stages are children of the stage that created them."""

import time
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC
from typing import NamedTuple

from rich.text import Text

from perdure import StageStatus
from perdure.v1.outline_service_pb2 import StageOutline
from perdure.v1.run_pb2 import Decision
from perdure_server.cli.outline_reader import Counts, Outline, status_of
from perdure_server.cli.render.output import coloured, escaped, local_time, table
from perdure_server.wording import compact_duration, shortened

# A handler that keeps appending itself can nest to any depth. Stages deeper than this are not indented further.
_MAX_DEPTH = 8


class _Node(NamedTuple):
    """One row of the tree: a stage, or the counts of a parent's children that the outline left out."""

    item: StageOutline | Counts
    depth: int
    # The tree lines drawn before this row's name, and the indentation that its children's rows start with.
    prefix: str
    indent: str


def stage_tree(outline: Outline, width: int | None = None) -> list[Text]:
    rows = (_row(node, outline) for node in _nodes(outline))
    return table(["STAGE", "STATUS", "TIME", "DETAIL"], rows, width)


def detail(stage: StageOutline) -> str:
    parts = [stage.waiting_on]
    if stage.HasField("error") and status_of(stage) is not StageStatus.STALLED:
        parts.append(f"{stage.error.code}: {shortened(stage.error.message)}")
    if stage.output_preview not in ("", "null"):
        parts.append(shortened(stage.output_preview))
    elif stage.progress_preview and status_of(stage) is not StageStatus.COMPLETED:
        parts.append(f"progress {shortened(stage.progress_preview)}")
    if stage.attempt_count > 1 and not stage.workflow:
        parts.append(f"{stage.attempt_count:,} attempts")
    return "; ".join(filter(None, parts))


def by_status(counts: Counts) -> str:
    return ", ".join(f"{counts[status]:,} {status}" for status in StageStatus if status in counts)


def _nodes(outline: Outline) -> Iterator[_Node]:
    """Yield the rows in depth-first order. This uses a stack, since stages can nest past Python's recursion limit."""
    names = {stage.name for stage in outline.stages}
    children: dict[str, list[StageOutline | Counts]] = defaultdict(list)
    for stage in outline.stages:
        children[stage.appended_by if stage.appended_by in names else ""].append(stage)
    for parent, counts in outline.left_out.items():
        children[parent].append(counts)

    unvisited = [_Node(item, 0, "", "") for item in reversed(children[""])]
    while unvisited:
        yield (node := unvisited.pop())
        if isinstance(node.item, StageOutline):
            items = reversed(children.get(node.item.name, []))
            unvisited += (_child_node(node, item, is_last=index == 0) for index, item in enumerate(items))


def _child_node(parent: _Node, item: StageOutline | Counts, *, is_last: bool) -> _Node:
    if parent.depth >= _MAX_DEPTH:
        return _Node(item, parent.depth, parent.indent + "… ", parent.indent)

    prefix, indent = ("└─ ", "   ") if is_last else ("├─ ", "│  ")
    return _Node(item, parent.depth + 1, parent.indent + prefix, parent.indent + indent)


def _row(node: _Node, outline: Outline) -> list[str | Text]:
    stage = node.item
    if not isinstance(stage, StageOutline):
        more = Text(f"{node.prefix}… {sum(stage.values()):,} more", style="dim")
        return [more, "", "", Text(by_status(stage), style="dim")]

    name = Text.assemble((node.prefix, "dim"), escaped(stage.name))
    if stage.handler and stage.handler != stage.name.partition("#")[0]:
        name.append(f" ({escaped(stage.handler)})", style="dim")
    decision = outline.decisions.get(stage.name)
    return [
        name,
        coloured(status_of(stage)),
        _time_taken(stage),
        _decided(decision) if decision else detail(stage),
    ]


def _decided(decision: Decision) -> str:
    text = "approved" if decision.approved else "rejected"
    if decision.by:
        text += f" by {shortened(decision.by)}"
    text += f" at {local_time(decision.decided_at.ToDatetime(UTC))}"
    return f"{text}: {shortened(decision.comment)}" if decision.comment else text


def _time_taken(stage: StageOutline) -> str:
    if not stage.HasField("began_at"):
        return ""
    end = stage.ended_at.ToMilliseconds() / 1000 if stage.HasField("ended_at") else time.time()
    return compact_duration(end - stage.began_at.ToMilliseconds() / 1000)

"""Draws stages as a tree, in which steps and appended stages are under the stage that made them."""

import time
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from rich.text import Text

from perdure import StageStatus
from perdure.v1.outline_service_pb2 import StageOutline
from perdure_server.cli.outline_reader import Counts, Outline, status_of
from perdure_server.cli.render.output import coloured, escaped, table
from perdure_server.wording import compact_duration, shortened

# A handler that appends itself nests without end. Deeper stages are listed at this depth.
_DEEPEST = 8


class _Branch(NamedTuple):
    """A stage, or those of its siblings that were left out."""

    item: StageOutline | Counts
    depth: int
    # What is drawn before it, and before the lines under it.
    lead: str
    indent: str


def stage_tree(outline: Outline, width: int | None = None) -> list[Text]:
    rows = (_row(branch) for branch in _branches(outline))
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


def _branches(outline: Outline) -> Iterator[_Branch]:
    """Depth first, and without recursion."""
    names = {stage.name for stage in outline.stages}
    children: dict[str, list[StageOutline | Counts]] = defaultdict(list)
    for stage in outline.stages:
        children[stage.appended_by if stage.appended_by in names else ""].append(stage)
    for parent, counts in outline.left_out.items():
        children[parent].append(counts)

    unvisited = [_Branch(item, 0, "", "") for item in reversed(children[""])]
    while unvisited:
        yield (branch := unvisited.pop())
        if isinstance(branch.item, StageOutline):
            items = reversed(children.get(branch.item.name, []))
            unvisited += (_under(branch, item, is_last=index == 0) for index, item in enumerate(items))


def _under(parent: _Branch, item: StageOutline | Counts, *, is_last: bool) -> _Branch:
    if parent.depth >= _DEEPEST:
        return _Branch(item, parent.depth, parent.indent + "… ", parent.indent)

    lead, indent = ("└─ ", "   ") if is_last else ("├─ ", "│  ")
    return _Branch(item, parent.depth + 1, parent.indent + lead, parent.indent + indent)


def _row(branch: _Branch) -> list[str | Text]:
    stage = branch.item
    if not isinstance(stage, StageOutline):
        more = Text(f"{branch.lead}… {sum(stage.values()):,} more", style="dim")
        return [more, "", "", Text(by_status(stage), style="dim")]

    name = Text.assemble((branch.lead, "dim"), escaped(stage.name))
    if stage.handler and stage.handler != stage.name.partition("#")[0]:
        name.append(f" ({escaped(stage.handler)})", style="dim")
    return [name, coloured(status_of(stage)), _time_taken(stage), detail(stage)]


def _time_taken(stage: StageOutline) -> str:
    if not stage.HasField("began_at"):
        return ""
    end = stage.ended_at.ToMilliseconds() / 1000 if stage.HasField("ended_at") else time.time()
    return compact_duration(end - stage.began_at.ToMilliseconds() / 1000)

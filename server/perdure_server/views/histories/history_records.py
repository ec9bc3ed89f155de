"""Reads a workflow's history a few records at a time, without loading its run.

A history is derived from the workflow's steps and the order in which they ended. Finding that order takes a pass
over all the steps, so the result, called the history's index, is cached for the next page of a long history.
"""

import secrets
from collections.abc import Iterator
from itertools import islice
from threading import Lock

from perdure._shared.enums import StageStatus
from perdure.v1.workflow_pb2 import HistoryRecord
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import Stage
from perdure_server.core.workflows import history, history_pages
from perdure_server.store import tables
from perdure_server.store.queries import payload_reads
from perdure_server.views import stage_rows
from perdure_server.views.batches import batched
from perdure_server.views.reader import ViewReader

_RECORDS_PER_READ = 100
# A cached index takes up to 5 MB.
_MOST_CACHED = 4

_column = tables.stages.c

_index_cache: dict[tuple[str, int], Stage] = {}
_index_cache_lock = Lock()


def indexed(reader: ViewReader, run: Run, workflow: Stage, cache_id: int = 0) -> Stage:
    """Return the workflow with its history's index: the positions of its steps, and the order in which they ended.

    If the cache has the workflow under `cache_id`, return that copy. The copy may be out of date, but it is still
    correct, since the history can only have grown.
    """
    assert workflow.workflow is not None
    with _index_cache_lock:
        cached = _index_cache.pop((run.id, cache_id), None)
    if cached is not None and _history_identity(cached) == _history_identity(workflow):
        return cached

    def children() -> Iterator[Stage]:
        for child in stage_rows.children(reader, run, workflow):
            workflow.children.append(child.position)
            yield child

    history.index(workflow, children())
    return workflow


def cache_index(run: Run, workflow: Stage) -> int:
    """Keep the workflow's history index for the next page. Return the id to pass to `indexed`, which works once."""
    number = 1 + secrets.randbelow(10**9 - 1)
    workflow.waits_for = ()
    with _index_cache_lock:
        _index_cache[run.id, number] = stage_rows.without_large_fields(workflow)
        if len(_index_cache) > _MOST_CACHED:
            del _index_cache[next(iter(_index_cache))]
    return number


def _history_identity(stage: Stage) -> object:
    return stage.workflow and (stage.position, stage.workflow.seed, stage.workflow.history_version)


def records(
    reader: ViewReader, run: Run, workflow: Stage, entries: int, steps: int
) -> Iterator[HistoryRecord]:
    """Yield a workflow's history records, after skipping this many entries and steps.

    `workflow` must come from `indexed`.
    """
    positions = workflow.workflow.entries if workflow.workflow else None
    assert positions is not None
    while True:
        ended = [each for each in positions[entries : entries + _RECORDS_PER_READ] if each is not None]
        _load(reader, run, workflow.children[steps : steps + _RECORDS_PER_READ], ended)
        drafts = history_pages.first_drafts(run, workflow, entries, steps, _RECORDS_PER_READ)

        for some in batched(drafts, lambda draft: draft.size):
            page = history_pages.Page(some, 0)
            yield from page.records(payload_reads.payloads(reader.connection, set(page.payload_keys())))
        if len(drafts) < _RECORDS_PER_READ:
            return

        asked = sum(draft.record.HasField("step") for draft in drafts)
        entries, steps = entries + len(drafts) - asked, steps + asked


def _load(reader: ViewReader, run: Run, asked: list[int], ended: list[int]) -> None:
    """Make `run.stages` contain only the steps that the next records start (`asked`) or end (`ended`)."""
    run.stages = {}
    for found in stage_rows.at_positions(reader, run, {*asked, *ended}):
        for step in found:
            step.spec, step.waits_for = b"", ()
            run.stages[step.position] = step

    # A step can fail because a stage that it appended failed. Its record then has the error of the first such
    # stage, so load that stage too.
    unexplained = [step.position for step in run.at(ended) if _may_have_failed_through_appended_stages(step)]
    if unexplained:
        conditions = (_column.position.in_(unexplained), stage_rows.HAS_CHILDREN)
        for step in run.at(stage_rows.positions(reader, run, len(unexplained), *conditions)):
            for failed in islice(_failures_below(reader, run, step), 1):
                step.children, run.stages[failed.position] = [failed.position], failed


def _may_have_failed_through_appended_stages(step: Stage) -> bool:
    has_succeeded = step.status is StageStatus.COMPLETED and not step.failing
    return not has_succeeded and step.status is not StageStatus.FAILED and step.workflow is None


def _failures_below(reader: ViewReader, run: Run, root: Stage) -> Iterator[Stage]:
    """Yield the failed stages under `root`, depth first as `Run.own_subtree` does, without entering workflows."""

    def children(parent: Stage) -> Iterator[Stage]:
        may_matter = (_column.status == "FAILED") | stage_rows.HAS_CHILDREN
        return stage_rows.each(reader, run, stage_rows.children_of(parent.position), may_matter)

    unvisited = [children(root)]
    while unvisited:
        stage = next(unvisited[-1], None)
        if stage is None:
            unvisited.pop()
        elif stage.status is StageStatus.FAILED:
            yield stage
        elif stage.workflow is None:
            unvisited.append(children(stage))

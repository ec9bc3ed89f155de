"""Reads what `perdure show` says of a run beyond its outline: who decided, and which versions its workflows need.

The server gives these only with a run's whole stages and histories, so a large run's are read only on request.
"""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import Any

from perdure import Run
from perdure._client.drivers import BlockingDriver, Call, CallSequence, SubClient, operation
from perdure._shared.enums import ErrorCode
from perdure._shared.errors import Conflict, DataLoss, InvalidRequest
from perdure._shared.run_requests import entity_handler
from perdure.v1 import run_service_pb2 as wire
from perdure.v1.outline_service_pb2 import StageOutline
from perdure.v1.run_pb2 import Decision
from perdure_server.cli.outline_reader import Outline, status_of

_MOST_STAGES = 2_000
_MOST_PAGES = 5
# The outline is still worth showing if a history is rewritten meanwhile or is of a newer release than this command, or
# if a payload is damaged.
_REFUSALS = (Conflict, InvalidRequest, DataLoss)


def with_details(run: Run[Any], outline: Outline, *, in_full: bool) -> Outline:
    if not in_full and sum(outline.totals.values()) > _MOST_STAGES:
        return outline
    reader = _DetailReader(run, in_full=in_full)
    with suppress(*_REFUSALS):
        outline = replace(outline, decisions=reader.decisions(outline))
    with suppress(*_REFUSALS):
        outline = replace(outline, versions=reader.versions(outline))
    return outline


class _DetailReader(SubClient, BlockingDriver):
    def __init__(self, run: Run[Any], *, in_full: bool) -> None:
        super().__init__(run)
        self._most_pages = None if in_full else _MOST_PAGES

    @operation
    def decisions(self, outline: Outline) -> CallSequence[dict[str, Decision]]:
        # A stage that has begun again since the outline was read is another question, whose decision is left out.
        unread = {stage.name: stage.began_at for stage in outline.stages if _may_be_decided(stage)}
        request, found, page_count = wire.GetRunRequest(run_id=outline.run.id), {}, 0
        while unread and page_count != self._most_pages:
            reply = yield Call("GetRun", request)
            for stage in reply.stages:
                if unread.pop(stage.name, None) == stage.began_at and stage.HasField("decision"):
                    found[stage.name] = stage.decision
            if not reply.next_page_token:
                break
            request.page_token, page_count = reply.next_page_token, page_count + 1
        return found

    @operation
    def versions(self, outline: Outline) -> CallSequence[dict[str, list[int]]]:
        waiting = {stage.name for stage in outline.stages if _is_open_workflow(stage)}
        found = defaultdict[str, set[int]](set)
        for history in (yield from self._histories(outline.run.id)) if waiting else []:
            # A workflow whose code has not run yet can take any version. For the others, unset means 1.
            if history.stage in waiting and (history.version or history.replay_until):
                found[history.handler].add(history.version or 1)
        return {handler: sorted(versions) for handler, versions in found.items()}

    def _histories(self, run_id: str) -> CallSequence[list[wire.WorkflowHistory]]:
        """Return the histories that end within the pages that may be read, since a history's version comes last."""
        request, page_count = wire.GetHistoryRequest(run_id=run_id), 0
        data = defaultdict[int, bytearray](bytearray)
        while True:
            reply = yield Call("GetHistory", request)
            for piece in reply.pieces:
                data[piece.position] += piece.data
            if not reply.next_page_token:
                break
            request.page_token, page_count = reply.next_page_token, page_count + 1
            if page_count == self._most_pages:
                data.popitem()
                break
        return [wire.WorkflowHistory.FromString(bytes(each)) for each in data.values()]


def _may_be_decided(stage: StageOutline) -> bool:
    return stage.error.code == ErrorCode.BUSINESS_REJECTED or stage.output_preview.startswith('{"approved"')


def _is_open_workflow(stage: StageOutline) -> bool:
    """An entity's method runs as a workflow, but has no versions."""
    is_call = stage.handler.startswith(entity_handler(""))
    return stage.workflow and not is_call and not status_of(stage).is_terminal

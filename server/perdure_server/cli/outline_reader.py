"""Reads a run's outline from the server: a limited number of the run's stages, and counts of the rest."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from perdure import Run, RunSummary, StageStatus, Unavailable
from perdure._client.drivers import BlockingDriver, Call, CallSequence, SubClient, operation, pages
from perdure._client.views import run_summary
from perdure.v1 import run_pb2
from perdure.v1.outline_service_pb2 import GetOutlineRequest, StageCount, StageOutline, SuggestedAction
from perdure.v1.run_service_pb2 import GetRunRequest, WaitRunRequest

_MIN_PAUSE_SECONDS = 0.1
# The pause between reads is this many times as long as the last read took, so that watching a large run puts little
# load on the server.
_PAUSE_PER_READ = 4
# The outline is read again even when the run has not changed, because the reason that a stage waits can change on its
# own, for example when a worker starts. The interval is 1 s, or 20 times as long as the last read took if that is more.
_REFRESH_SECONDS = 1
_REFRESH_PER_READ = 20

Counts = dict[StageStatus, int]


@dataclass(frozen=True)
class Outline:
    run: RunSummary
    values: dict[str, str]
    value_count: int
    unread_signals: list[str]
    stages: list[StageOutline]
    totals: Counts
    # Counts of the stages that are not in `stages`, by the name of their parent stage. The top level's key is "".
    left_out: dict[str, Counts]
    suggested_actions: list[SuggestedAction]
    # The connection error, if the latest read failed and this outline is therefore out of date.
    outage: str | None = None
    # These two are empty unless `run_details.py` has filled them in: the decisions by the name of their stage, and the
    # versions that the open workflows need by the name of the workflow.
    decisions: dict[str, run_pb2.Decision] = field(default_factory=dict)
    versions: dict[str, list[int]] = field(default_factory=dict)

    @property
    def is_whole(self) -> bool:
        """Whether `stages` has every stage of the run."""
        return len(self.stages) >= sum(self.totals.values())


def status_of(message: StageOutline | StageCount) -> StageStatus:
    return StageStatus(run_pb2.StageStatus.Name(message.status).removeprefix("STAGE_STATUS_"))


class OutlineReader(SubClient, BlockingDriver):
    """Reads outlines of one run. Each has at most `max_stages` stages, or every stage if that is None."""

    def __init__(self, run: Run[Any], max_stages: int | None) -> None:
        super().__init__(run)
        self._run_id = run.id
        self.max_stages = max_stages

    @operation
    def read(self) -> CallSequence[Outline]:
        request = GetOutlineRequest(
            run_id=self._run_id, max_stages=self.max_stages, every_stage=self.max_stages is None
        )
        reply = yield Call("GetOutline", request)
        stages = list(reply.stages)
        if reply.next_page_token:
            request.page_token = reply.next_page_token
            stages += yield from pages("GetOutline", request, "stages")

        left_out: dict[str, Counts] = {}
        for each in reply.left_out:
            left_out.setdefault(each.appended_by, {})[status_of(each)] = each.count

        return Outline(
            run=run_summary(reply.run),
            values=dict(sorted(reply.value_previews.items())),
            value_count=reply.value_count,
            unread_signals=list(reply.unread_signals),
            stages=stages,
            totals={status_of(each): each.count for each in reply.totals},
            left_out=left_out,
            suggested_actions=list(reply.suggested_actions),
        )

    @operation
    def unread_calls(self) -> CallSequence[set[str]]:
        """Return the names among the oldest unread signals that are calls, which an outline does not tell apart."""
        reply = yield Call("GetRun", GetRunRequest(run_id=self._run_id))
        return {signal.name for signal in reply.unread_signals if signal.call}

    def follow(self) -> Iterator[Outline]:
        """Yield the outline now, and again whenever it may have changed, until the run ends.

        If the server becomes unreachable, this yields the last outline with `outage` set, and keeps trying.
        """
        outline, read_seconds = self._timed_read()
        yield outline

        while not outline.run.is_terminal:
            time.sleep(max(_MIN_PAUSE_SECONDS, read_seconds * _PAUSE_PER_READ))
            try:
                self._await_change(
                    outline.run.version, max(_REFRESH_SECONDS, read_seconds * _REFRESH_PER_READ)
                )
                outline, read_seconds = self._timed_read()
            except Unavailable as error:
                outline = replace(outline, outage=str(error))
            yield outline

    def _timed_read(self) -> tuple[Outline, float]:
        began = time.monotonic()
        return self.read(), time.monotonic() - began

    @operation
    def _await_change(self, version: int, seconds: float) -> CallSequence[None]:
        request = WaitRunRequest(run_id=self._run_id, after_version=version, wait_seconds=seconds)
        yield Call("WaitRun", request, seconds + self._timeout)

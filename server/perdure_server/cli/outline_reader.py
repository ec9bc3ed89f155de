"""Reads a run's outline: a bounded number of its stages, and counts of the others."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from perdure import Run, RunSummary, StageStatus, Unavailable
from perdure._client.drivers import Blocking, Call, Part, Steps, operation, pages
from perdure._client.views import run_summary
from perdure.v1 import run_pb2
from perdure.v1.outline_service_pb2 import GetOutlineRequest, StageCount, StageOutline
from perdure.v1.run_service_pb2 import WaitRunRequest

_LEAST_PAUSE = 0.1
# A large run is read less often, so that watching it costs the server little.
_PAUSE_PER_READ = 4
# What a stage waits on can change with no change to its run, as when a worker starts.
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
    # By the name of the stage that they are under, which is empty at the top level.
    left_out: dict[str, Counts]
    # Why it could not be read again, if it is out of date.
    outage: str | None = None

    @property
    def is_whole(self) -> bool:
        return len(self.stages) >= sum(self.totals.values())


def status_of(message: StageOutline | StageCount) -> StageStatus:
    return StageStatus(run_pb2.StageStatus.Name(message.status).removeprefix("STAGE_STATUS_"))


class OutlineReader(Part, Blocking):
    """It reads at most `max_stages` of a run's stages, or all if that is None."""

    def __init__(self, run: Run[Any], max_stages: int | None) -> None:
        super().__init__(run)
        self._run_id = run.id
        self.max_stages = max_stages

    @operation
    def read(self) -> Steps[Outline]:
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
        )

    def follow(self) -> Iterator[Outline]:
        """The outline now, and again whenever it may have changed, until the run ends. It outlasts outages."""
        outline, cost = self._timed_read()
        yield outline

        while not outline.run.is_terminal:
            time.sleep(max(_LEAST_PAUSE, cost * _PAUSE_PER_READ))
            try:
                self._await_change(outline.run.version, max(_REFRESH_SECONDS, cost * _REFRESH_PER_READ))
                outline, cost = self._timed_read()
            except Unavailable as error:
                outline = replace(outline, outage=str(error))
            yield outline

    def _timed_read(self) -> tuple[Outline, float]:
        began = time.monotonic()
        return self.read(), time.monotonic() - began

    @operation
    def _await_change(self, version: int, seconds: float) -> Steps[None]:
        request = WaitRunRequest(run_id=self._run_id, after_version=version, wait_seconds=seconds)
        yield Call("WaitRun", request, seconds + self._timeout)

"""Remembers which worker ran each workflow's last turn, so that the next turn can go to the same worker.

That worker still has the workflow instance in memory, and need not replay the history. Any worker can run the turn
correctly, so this record is kept only in memory and may be lost.
"""

from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from perdure_server.engine.dispatch.task_requests import TaskRequest
from perdure_server.store.queries.work_reads import QueuedStage

_MAX_REMEMBERED = 20_000
# How long a workflow may wait for its last worker, which is usually back with a task request in about a millisecond.
_MAX_WAIT_SECONDS = 0.05
# A history of up to this many entries is quicker to replay on another worker than to wait for.
_LONG_HISTORY = 50


class LastWorker(NamedTuple):
    """The worker session that was given a workflow's last turn, and the length of the history at that time."""

    session: Hashable
    entry_count: int
    stalled: bool = False

    def prefers(self, task_request: TaskRequest) -> bool:
        """Whether the request comes from the last worker or, if the workflow stalled there, from any other worker."""
        return (task_request.session == self.session) != self.stalled

    def is_worth_a_wait(self, waited: float) -> bool:
        """Whether a workflow that has been queued for `waited` seconds should keep waiting for its last worker."""
        return not self.stalled and self.entry_count > _LONG_HISTORY and waited < _MAX_WAIT_SECONDS


class Affinity:
    def __init__(self) -> None:
        self._last_workers: OrderedDict[tuple[str, int], LastWorker] = OrderedDict()

    def note_turn(self, run_id: str, position: int, session: Hashable, entry_count: int) -> None:
        self._last_workers.pop((run_id, position), None)
        self._last_workers[run_id, position] = LastWorker(session, entry_count)
        if len(self._last_workers) > _MAX_REMEMBERED:
            self._last_workers.popitem(last=False)

    def note_stall(self, run_id: str, position: int) -> None:
        if last_worker := self._last_workers.get((run_id, position)):
            self._last_workers[run_id, position] = last_worker._replace(stalled=True)

    def last_worker(self, queued: QueuedStage) -> LastWorker | None:
        return self._last_workers.get((queued.run_id, queued.position))

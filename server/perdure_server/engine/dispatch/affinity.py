"""Which worker should have a workflow's next turn. It is only a hint, so it is kept in memory alone."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from perdure_server.engine.dispatch.task_requests import TaskRequest
from perdure_server.store.queries.work_reads import QueuedStage

_MAX_REMEMBERED = 20_000
# A worker is between two polls for about a millisecond. A short history is quicker replayed than waited for.
_MAX_WAIT_SECONDS = 0.05
_LONG_HISTORY = 50


class LastWorker(NamedTuple):
    session: Hashable
    entry_count: int
    stalled: bool = False

    def prefers(self, task_request: TaskRequest) -> bool:
        """The worker that has it cached, or after a stall any other."""
        return (task_request.session == self.session) != self.stalled

    def is_worth_a_wait(self, waited: float) -> bool:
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

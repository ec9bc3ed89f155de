"""Which worker should have a workflow's next turn. It is only a hint, so it is kept in memory alone."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from perdure_server.engine.dispatch.task_requests import TaskRequest
from perdure_server.store.queries.work_reads import QueuedStage

_MOST_REMEMBERED = 20_000
# A worker is between two polls for about a millisecond. A short history is quicker replayed than waited for.
_PATIENCE_SECONDS = 0.05
_LONG_HISTORY = 50


class Hint(NamedTuple):
    session: Hashable
    entry_count: int
    stalled: bool = False

    def suits(self, task_request: TaskRequest) -> bool:
        """The worker that has it cached, or after a stall any other."""
        return (task_request.session == self.session) != self.stalled

    def is_worth_a_wait(self, waited: float) -> bool:
        return not self.stalled and self.entry_count > _LONG_HISTORY and waited < _PATIENCE_SECONDS


class Affinity:
    def __init__(self) -> None:
        self._hints: OrderedDict[tuple[str, int], Hint] = OrderedDict()

    def note_turn(self, run_id: str, position: int, session: Hashable, entry_count: int) -> None:
        self._hints.pop((run_id, position), None)
        self._hints[run_id, position] = Hint(session, entry_count)
        if len(self._hints) > _MOST_REMEMBERED:
            self._hints.popitem(last=False)

    def note_stall(self, run_id: str, position: int) -> None:
        if hint := self._hints.get((run_id, position)):
            self._hints[run_id, position] = hint._replace(stalled=True)

    def hint(self, queued: QueuedStage) -> Hint | None:
        return self._hints.get((queued.run_id, queued.position))

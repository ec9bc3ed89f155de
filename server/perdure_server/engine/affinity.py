"""Which worker should have a workflow's next turn. It is only a hint, so it is kept in memory alone."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from perdure_server.engine.polls import Poll
from perdure_server.store.reads import Queued

_MOST_REMEMBERED = 20_000
# A worker is between two polls for about a millisecond. A short history is quicker replayed than waited for.
_PATIENCE_SECONDS = 0.05
_LONG_HISTORY = 50


class _Hint(NamedTuple):
    session: str
    entry_count: int
    stalled: bool = False


class Affinity:
    def __init__(self) -> None:
        self._hints: OrderedDict[tuple[str, int], _Hint] = OrderedDict()

    def note_turn(self, run_id: str, position: int, session: str, entry_count: int) -> None:
        self._hints.pop((run_id, position), None)
        self._hints[run_id, position] = _Hint(session, entry_count)
        if len(self._hints) > _MOST_REMEMBERED:
            self._hints.popitem(last=False)

    def note_stall(self, run_id: str, position: int) -> None:
        if hint := self._hints.get((run_id, position)):
            self._hints[run_id, position] = hint._replace(stalled=True)

    def choose(self, queued: Queued, polls: Iterable[Poll], now: float) -> Poll | None:
        """The worker that has it cached, or after a stall any other. None means that it is worth a short wait.

        `polls` are those with room, at least one, in order of turn.
        """
        hint = self._hints.get((queued.run_id, queued.position))
        first = None
        for poll in polls:
            if hint is None or (poll.session == hint.session) != hint.stalled:
                return poll
            first = first or poll

        is_worth_a_wait = hint is not None and not hint.stalled and hint.entry_count > _LONG_HISTORY
        return None if is_worth_a_wait and now < queued.queued_at + _PATIENCE_SECONDS else first

"""Remembers the handlers of workers that have gone, so that the dashboard can show them as unserved."""

from collections.abc import Iterable
from itertools import islice

_MOST_PER_APP = 1_000
_KEPT_SECONDS = 24 * 3600


class FormerHandlers:
    def __init__(self) -> None:
        # When each application's handlers were last offered, in the order in which they were noted.
        self._by_app: dict[str, dict[str, float]] = {}

    def note(self, app: str, handlers: Iterable[str], last_seen: float) -> None:
        known = self._by_app.setdefault(app, {})
        for name in islice(handlers, _MOST_PER_APP):
            known[name] = max(known.pop(name, last_seen), last_seen)
        for name in list(islice(known, max(len(known) - _MOST_PER_APP, 0))):
            del known[name]

    def of_app(self, app: str, now: float) -> dict[str, float]:
        known = self._by_app.get(app, {})
        return {name: last_seen for name, last_seen in known.items() if last_seen > now - _KEPT_SECONDS}

"""Remembers how long each handler takes, so that quick tasks can go to one worker together.

A message costs a server and a worker more than a quick task does. If such tasks were spread over a large fleet, each
would need a message of its own. These figures only save time, so they are kept in memory and may be lost.
"""

from perdure_server.engine.dispatch.task_requests import Queue

# A worker is given tasks together only as far as they take this long in all, and never more than `_MOST_TOGETHER`.
_TOGETHER_SECONDS = 0.02
_MOST_TOGETHER = 32
# A handler's mean starts here, and each attempt has this weight in it. So a handler counts as quick only after some
# hundreds of quick attempts, and one attempt of a few seconds ends that.
_FIRST_MEAN_SECONDS, _WEIGHT = 1, 1 / 64
_LONGEST_SECONDS = 60
_MOST_REMEMBERED = 10_000


class Durations:
    def __init__(self) -> None:
        self._means: dict[Queue, float] = {}

    def note(self, queue: Queue, seconds: float) -> None:
        if len(self._means) > _MOST_REMEMBERED:
            self._means.clear()
        mean = self._means.get(queue, _FIRST_MEAN_SECONDS)
        self._means[queue] = mean + (min(seconds, _LONGEST_SECONDS) - mean) * _WEIGHT

    def tasks_together(self, app: str, handler: str) -> int:
        """Return how many of the handler's tasks one worker may be given before an idle worker gets any."""
        mean = self._means.get(Queue(app, handler), _FIRST_MEAN_SECONDS)
        return int(_TOGETHER_SECONDS / max(mean, _TOGETHER_SECONDS / _MOST_TOGETHER))

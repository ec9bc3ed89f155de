"""Says which workers may take a READY stage.

A stage's *route* is its one key for that purpose. The shared queues, the limiters, the metrics and `waiting_on` all go
by it. Most routes are plain: any worker that serves the handler will do, and the route's text is the handler's name.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from perdure._shared import queues, step_identity

# No name contains a control character. A route that is not plain begins with one, and so sorts before " ".
_SEPARATOR = "\x1f"
_TAG_LENGTH = 8


class Route(NamedTuple):
    handler: str
    queue: str = ""
    # The version of the workflow that the worker must have, or 0.
    version: int = 0
    # The worker must have the function with this origin, or else serve the workflow whose name has the tag `caller`.
    origin: str = ""
    caller: str = ""
    # The code ids, and the tags of workers' sessions, on which the workflow has stalled. Those workers are left out.
    misfits: tuple[str, ...] = ()

    @property
    def text(self) -> str:
        if self == Route(self.handler):
            return self.handler
        return _SEPARATOR.join(
            ["", self.handler, self.queue, str(self.version), self.origin, self.caller, *self.misfits]
        )

    @property
    def is_to_one_worker(self) -> bool:
        return self.queue.startswith(queues.OWN_PREFIX)


def is_plain(text: str) -> bool:
    return not text.startswith(_SEPARATOR)


@lru_cache(maxsize=2_000)
def parse(text: str) -> Route:
    if is_plain(text):
        return Route(text)
    _, handler, queue, version, origin, caller, *misfits = text.split(_SEPARATOR)
    return Route(handler, queue, int(version), origin, caller, tuple(misfits))


@lru_cache(maxsize=2_000)
def tag_of(name: str) -> str:
    return step_identity.digest(name)[:_TAG_LENGTH]


class Abilities(NamedTuple):
    """What decides which routes a worker serves. The order of the fields is the stored format."""

    # The origin of each handler that the worker serves, or "" if the worker did not say.
    origins: Mapping[str, str]
    queues: Sequence[str] = ()
    # The handlers whose default queue the worker does not list, each with that queue.
    missing_queues: Mapping[str, str] = {}
    # The versions of each workflow, in rising order.
    versions: Mapping[str, Sequence[int]] = {}
    # The tags of the workflows' names.
    workflow_tags: Sequence[str] = ()
    # The worker's code id and the tag of its session, by either of which a route can leave it out.
    tags: Sequence[str] = ()

    def serves(self, route: Route) -> bool:
        handler, queue = route.handler, route.queue
        return (
            handler in self.origins
            and (queues.is_served(queue, self.queues) if queue else handler not in self.missing_queues)
            and (not route.version or self.has_version(handler, route.version))
            and (route.origin in ("", self.origins[handler]) or route.caller in self.workflow_tags)
            and not any(tag in route.misfits for tag in self.tags)
        )

    def has_version(self, handler: str, version: int) -> bool:
        return version in self.versions.get(handler, (1,))

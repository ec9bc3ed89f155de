"""The rules for queues, which the SDK and the server share."""

from collections.abc import Collection

from perdure._shared import truncation, validation
from perdure._shared.errors import InvalidRequest

# In a worker's list, this stands for every queue that is not a worker's own.
EVERY_QUEUE = "*"
OWN_PREFIX = "worker:"
NAME_BYTES = 100
PER_WORKER = 100


def is_served(queue: str, listed: Collection[str]) -> bool:
    """Return whether a worker that lists these queues takes the stages of `queue`. Empty means no queue."""
    return not queue or queue in listed or (EVERY_QUEUE in listed and not queue.startswith(OWN_PREFIX))


def check(name: str) -> None:
    """Check the queue of a stage or of a handler."""
    check_listed(name)
    if name == EVERY_QUEUE:
        raise InvalidRequest(f"queue must be one queue's name; only a worker can list {EVERY_QUEUE!r}")


def check_listed(name: str) -> None:
    validation.check_name(name, "queue")
    validation.check_size(truncation.size_of(name), NAME_BYTES, "queue")
    if name != name.strip():
        raise InvalidRequest(f"queue {name!r} begins or ends with a space")
    if "," in name and not name.startswith(OWN_PREFIX):
        raise InvalidRequest(f"queue {name!r} has a comma; to list several queues, give each by itself")

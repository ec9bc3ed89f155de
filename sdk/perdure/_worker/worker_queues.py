"""The queues that a worker lists: those that it was given, and one of its own."""

import os
from collections.abc import Iterable

from perdure._definitions.arguments import names
from perdure._shared import queues, validation
from perdure._shared.errors import InvalidRequest

_ID_BYTES = 60


class WorkerQueues:
    def __init__(self, worker_id: str, given: str | Iterable[str]) -> None:
        chosen = list(dict.fromkeys(names(given, "queues")))
        validation.check_count(len(chosen), queues.PER_WORKER - 1, "queues")
        for name in chosen:
            queues.check_listed(name)
            if name.startswith(queues.OWN_PREFIX):
                raise InvalidRequest(
                    f"queue {name!r}: names that begin with {queues.OWN_PREFIX!r} are workers' own"
                )

        # A worker that is started again may have the same id, but need not have the same files.
        short_id = worker_id.encode()[:_ID_BYTES].decode(errors="ignore")
        self.own = f"{queues.OWN_PREFIX}{short_id}/{os.urandom(6).hex()}"
        self.listed = [*chosen, self.own]

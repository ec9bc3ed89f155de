"""Fills a database with many ended runs of a few kinds, and a backlog of runs that no worker serves."""

from collections.abc import Sequence
from typing import NamedTuple

from lib.benchmark import handlers
from lib.benchmark.support import run_copies
from lib.benchmark.support.deployment import with_worker
from lib.benchmark.workload import STEPS
from lib.processes import Server
from perdure import Client, Pipeline, RunStatus

_UNSERVED = "served-by-no-worker"
_STARTS_AT_ONCE = 10_000
_TIMEOUT_SECONDS = 60


class Kind(NamedTuple):
    name: str
    labels: dict[str, str]
    status: RunStatus
    runs: int


# Runs of these kinds are really run, and then copied with SQL.
_COMMON = [
    Kind("order", {"region": "eu"}, RunStatus.COMPLETED, 50),
    Kind("order", {"region": "us"}, RunStatus.COMPLETED, 20),
    Kind("invoice", {"region": "us"}, RunStatus.COMPLETED, 20),
    Kind("invoice", {"region": "us"}, RunStatus.FAILED, 10),
]

# Runs of these kinds are not copied, so they stay rare. The first kind's name, label and status are each common, but
# its failed status is rare together with either of the others, which is the hardest case for a filtered list.
_RARE = [
    Kind("order", {"region": "eu"}, RunStatus.FAILED, 5),
    Kind("audit", {}, RunStatus.CANCELLED, 5),
]

ORIGINALS = sum(kind.runs for kind in _COMMON)

# The idempotency key of the first copy of the first run.
OLDEST_KEY = f"{run_copies.prefix(0)}key-0"


def fill(db: str, ended: int, unserved: int) -> list[Kind]:
    """Fill the database, and return the kinds of run that it then contains.

    `ended` is rounded down to a multiple of `ORIGINALS`. The `_RARE` runs and the `unserved` runs are extra.
    """
    with Server(db) as server:
        with with_worker(server), Client(server.address) as client:
            _run(client, _COMMON, "key")
        server.stop()

    times = ended // ORIGINALS
    run_copies.multiply(db, times - 1)

    backlog = Kind("backlog", {}, RunStatus.RUNNING, unserved)
    with Server(db) as server:
        with with_worker(server), Client(server.address) as client:
            _run(client, _RARE, "rare-key")
            for done in range(0, unserved, _STARTS_AT_ONCE):
                client.start_many([_pipeline(backlog)] * min(_STARTS_AT_ONCE, unserved - done))
        server.stop()

    return [*(kind._replace(runs=kind.runs * times) for kind in _COMMON), *_RARE, backlog]


def _run(client: Client, kinds: Sequence[Kind], key: str) -> None:
    wanted = [kind for kind in kinds for _ in range(kind.runs)]
    keys = [f"{key}-{number}" for number in range(len(wanted))]

    for kind, run in zip(
        wanted, client.start_many(map(_pipeline, wanted), idempotency_keys=keys), strict=True
    ):
        if kind.status is RunStatus.CANCELLED:
            run.cancel()
        if (status := run.wait(_TIMEOUT_SECONDS).status) is not kind.status:
            raise RuntimeError(f"a run of {kind} ended {status}")


def _pipeline(kind: Kind) -> Pipeline:
    pipeline = Pipeline(kind.name, labels=kind.labels)
    if kind.status in (RunStatus.RUNNING, RunStatus.CANCELLED):
        return pipeline.stage("wait", _UNSERVED)

    for number in range(STEPS - 1):
        pipeline.stage(f"step-{number}", handlers.count)
    if kind.status is RunStatus.FAILED:
        return pipeline.stage("last", handlers.echo, "not a number")
    return pipeline.stage("last", handlers.count)

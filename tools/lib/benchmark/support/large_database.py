"""A database with a long past: many ended runs of a few kinds, and a backlog that no worker serves."""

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


# These are run for real, and then copied.
_COMMON = [
    Kind("order", {"region": "eu"}, RunStatus.COMPLETED, 50),
    Kind("order", {"region": "us"}, RunStatus.COMPLETED, 20),
    Kind("invoice", {"region": "us"}, RunStatus.COMPLETED, 20),
    Kind("invoice", {"region": "us"}, RunStatus.FAILED, 10),
]

# The first has a common name, label and status, which meet nowhere else. That is the hardest to find.
_RARE = [
    Kind("order", {"region": "eu"}, RunStatus.FAILED, 5),
    Kind("audit", {}, RunStatus.CANCELLED, 5),
]

ORIGINALS = sum(kind.runs for kind in _COMMON)

# That of the first copy of the first run.
OLDEST_KEY = f"{run_copies.prefix(0)}key-0"


def fill(db: str, ended: int, unserved: int) -> list[Kind]:
    """Return what it then holds. `ended` is rounded down to whole copies, and the rare runs are extra."""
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

"""DBOS: a library with no server, in one process, on the PostgreSQL that Perdure is measured on."""

from functools import partial
from pathlib import Path

from lib.benchmark.peers.install import install, installed_version
from lib.benchmark.peers.peer import Measurement, Peer, run_client, start_module
from lib.benchmark.support.database import new_database, stored_bytes
from lib.benchmark.workload import IN_FLIGHT
from lib.postgres import Postgres

# DBOS reached its best rate with this many callers. More callers only contend for the GIL.
_IN_PROCESS_CALLERS = 4
_POLLING_SECONDS = 0.01


def prepare(postgres: Postgres) -> Peer:
    home = install("dbos")
    return Peer(
        f"DBOS {installed_version(home, 'dbos')} is on PostgreSQL, and its steps run in their caller. "
        f"In-process, so does the run, with {_IN_PROCESS_CALLERS} in flight, which is its best.\n"
        f"Queued, the queue and the result are polled every {_POLLING_SECONDS * 1000:g} ms.",
        modes={
            "in-process": partial(_measure, home, postgres, None, _IN_PROCESS_CALLERS),
            "queued": partial(_measure, home, postgres, _POLLING_SECONDS, IN_FLIGHT),
        },
    )


def _measure(
    home: Path, postgres: Postgres, polling_seconds: float | None, in_flight: int, seconds: float, steps: int
) -> Measurement:
    with new_database(postgres) as db:
        # Create DBOS's tables first, so that their empty size is not counted as what the steps store.
        with start_module(home, "lib.benchmark.peers.dbos_app", db) as migration:
            migration.wait_for_output("migrated")
        empty = stored_bytes(db)

        options = {"db": db, "polling_seconds": polling_seconds, "in_flight": in_flight, "steps": steps}
        speed = run_client(home, "lib.benchmark.peers.dbos_client", seconds, [postgres], **options)
        return Measurement(speed, stored_bytes(db) - empty)

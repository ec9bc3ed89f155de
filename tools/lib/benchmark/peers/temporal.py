"""Temporal: its development server on a SQLite file, a worker, and a client, in three processes."""

import re
import subprocess
from functools import partial
from pathlib import Path

from lib.benchmark.peers.install import CONDA_FOLDER, install, installed_version
from lib.benchmark.peers.peer import Measurement, Peer, run_client, start_module
from lib.benchmark.support.database import SQLITE, new_database, stored_bytes
from lib.processes import Process, free_port

_CAVEAT = "Temporal is on its development server, which is not what it runs in production."

_CLI_VERSION = "1.7.0"

_TUNING = [
    *("--sqlite-pragma", "journal_mode=WAL"),
    *("--sqlite-pragma", "synchronous=FULL"),
    *("--dynamic-config-value", "history.transferProcessorMaxPollRPS=10000"),
    *("--dynamic-config-value", "matching.numTaskqueueReadPartitions=1"),
    *("--dynamic-config-value", "matching.numTaskqueueWritePartitions=1"),
    # The version check would send a report to Temporal's makers.
    *("--dynamic-config-value", "frontend.enableServerVersionCheck=false"),
]


def prepare() -> Peer:
    home = install("temporal", conda_packages=[f"temporalio-cli={_CLI_VERSION}"])
    program = home / CONDA_FOLDER / "bin" / "temporal"

    [server] = re.findall(r"Server ([\d.]+)", subprocess.check_output([program, "--version"], text=True))
    return Peer(
        f"{_CAVEAT}\nIt is {server}, on SQLite with a synced log and one partition a queue. "
        f"Its Python SDK {installed_version(home, 'temporalio')} has more pollers and no sandbox.\n"
        "An activity is sent by the server. A local one runs in its workflow's worker.",
        modes={
            "activities": partial(_measure, home, program, False),
            "local activities": partial(_measure, home, program, True),
        },
    )


def _measure(home: Path, program: Path, local: bool, seconds: float, steps: int) -> Measurement:
    port = free_port()
    address = f"127.0.0.1:{port}"
    command = [program, "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", port, *_TUNING]

    with new_database(None) as db, Process(*command, "--db-filename", db.removeprefix(SQLITE)) as server:
        server.wait_for_output(f":{port}")
        empty = stored_bytes(db)

        with start_module(home, "lib.benchmark.peers.temporal_worker", address) as worker:
            worker.wait_for_output("connected")
            speed = run_client(
                home,
                "lib.benchmark.peers.temporal_client",
                seconds,
                [server, worker],
                address=address,
                local=local,
                steps=steps,
            )

        server.stop()
        return Measurement(speed, stored_bytes(db) - empty)

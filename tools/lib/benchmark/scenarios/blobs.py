"""Scenario: how fast blobs are stored and read, beside a plain copy of the same file, and in how much memory."""

import hashlib
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from lib.benchmark.results import Result, Samples, figures_of, ratio_of, samples_for
from lib.benchmark.settings import Settings
from lib.benchmark.support.database import new_database
from lib.benchmark.support.resource_usage import peak_mib
from lib.processes import Server
from perdure import Blob, Client

_MIB = 2**20
_LARGE_MIB, _SMALL_BYTES, _SMALL_COUNT = 1024, 10_000, 100
_COPY = "a checked copy"


def run(settings: Settings) -> Result:
    mib = settings.size(_LARGE_MIB)
    rounds = [_round(settings, mib) for _ in settings.rounds("blobs")]
    return Result(
        f"one blob of {mib:,} MiB and blobs of {_SMALL_BYTES:,} bytes, in a folder",
        figures=figures_of(rounds),
        ratios=[ratio_of(rounds, "mib_per_second", name, _COPY) for name in ("upload", "download")],
        notes=["The checked copy reads the file, computes its SHA-256, writes it, and waits for the disk."],
    )


def _round(settings: Settings, mib: int) -> Samples:
    with (
        TemporaryDirectory(prefix="perdure-bench-") as folder,
        new_database(settings.postgres) as db,
        Server(db, "--blobs", Path(folder) / "blobs") as server,
        Client(server.address) as client,
    ):
        with (path := Path(folder) / "large").open("wb") as file:
            file.writelines(os.urandom(_MIB) for _ in range(mib))
            os.fsync(file.fileno())

        stored: list[Blob] = []
        times = {
            _COPY: _seconds(lambda: _checked_copy(path)),
            "upload": _seconds(lambda: stored.append(client.blobs.put(Blob.of(path)))),
            "download": _seconds(lambda: _read_through(stored[0])),
        }
        puts = [
            _seconds(lambda: stored.append(client.blobs.put(Blob.of(os.urandom(_SMALL_BYTES)))))
            for _ in range(_SMALL_COUNT)
        ]
        reads = [_seconds(blob.read) for blob in stored[1:]]

        samples = samples_for("server", peak_mib=peak_mib(server))
    for name, seconds in times.items():
        samples |= samples_for(name, mib_per_second=mib / seconds)
    for name, each in (("a small upload", puts), ("a small download", reads)):
        samples |= samples_for(name, latency_ms=statistics.median(each) * 1000)
    return samples


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _checked_copy(path: Path) -> None:
    hashed = hashlib.sha256()
    with path.open("rb") as source, path.with_name("copy").open("wb") as target:
        while data := source.read(_MIB):
            hashed.update(data)
            target.write(data)
        os.fsync(target.fileno())


def _read_through(blob: Blob) -> None:
    with blob.open() as file:
        while file.read(_MIB):
            pass

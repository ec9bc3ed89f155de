"""Scenario: what encryption at rest costs."""

import secrets
from pathlib import Path
from tempfile import TemporaryDirectory

from lib.benchmark import handlers, load
from lib.benchmark.results import Result, Samples, figures_of, ratio_of, samples_for
from lib.benchmark.settings import Settings, rotated
from lib.benchmark.support.deployment import deploy, engine_pids
from lib.benchmark.workload import IN_FLIGHT, STEPS

_WORK = {
    "pipeline": load.PIPELINE,
    "workflow": load.running(handlers.count_to, STEPS),
    "pipeline with 10 KB inputs": load.running(load.chain(input="x" * 10_000)),
}


def run(settings: Settings) -> Result:
    with TemporaryDirectory(prefix="perdure-bench-") as folder:
        (key_file := Path(folder) / "key").write_text(secrets.token_hex(32))
        sides = {"plain": (), "encrypted": ("--encryption-key-file", key_file)}
        rounds = []
        for number in settings.rounds("encryption"):
            samples: Samples = {}
            for work in _WORK:
                for side in rotated(sides, number):
                    samples |= _measure(settings, work, side, sides[side])
            rounds.append(samples)

    return Result(
        f"runs of {STEPS} no-op steps with {IN_FLIGHT} in flight, with and without --encryption-key-file",
        figures=figures_of(rounds),
        ratios=[
            ratio_of(rounds, "steps_per_second", f"{work}, encrypted", f"{work}, plain") for work in _WORK
        ],
    )


def _measure(settings: Settings, work: str, side: str, flags: tuple[object, ...]) -> Samples:
    with deploy(settings, *flags) as deployment:
        pids = engine_pids(settings, deployment.server, deployment.worker)
        speed = load.drive(deployment.server.address, _WORK[work], settings.seconds, pids)
    return samples_for(
        f"{work}, {side}", steps_per_second=speed.steps_per_second, cpu_ms_per_step=speed.cpu_ms_per_step
    )

"""Scenario: what a server and a worker cost while there is nothing to do."""

from lib.benchmark import footprint
from lib.benchmark.deployment import deploy
from lib.benchmark.results import Result, figures_of
from lib.benchmark.settings import Settings


def run(settings: Settings) -> Result:
    rounds = []
    for _ in settings.rounds("idle"):
        with deploy(settings) as deployment:
            rounds.append(
                footprint.watch(settings, {"server": deployment.server, "worker": deployment.worker})
            )

    seconds = footprint.watch_seconds(settings)
    return Result(
        f"a server on an empty database and one connected worker, watched for {seconds:g} s",
        figures=figures_of(rounds),
        notes=footprint.notes(settings),
    )

"""Scenario: what a server and a worker cost while there is nothing to do."""

from lib.benchmark.results import Result, figures_of
from lib.benchmark.settings import Settings
from lib.benchmark.support import resource_usage
from lib.benchmark.support.deployment import deploy


def run(settings: Settings) -> Result:
    rounds = []
    for _ in settings.rounds("idle"):
        with deploy(settings) as deployment:
            rounds.append(
                resource_usage.watch(settings, {"server": deployment.server, "worker": deployment.worker})
            )

    seconds = resource_usage.watch_seconds(settings)
    return Result(
        f"a server on an empty database and one connected worker, watched for {seconds:g} s",
        figures=figures_of(rounds),
        notes=resource_usage.notes(settings),
    )

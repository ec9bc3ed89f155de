"""Scenario: what a worker and a server cost while many workflows are suspended."""

from typing import Any

from lib.benchmark.handlers import wait_then_echo
from lib.benchmark.results import Result, figures_of
from lib.benchmark.settings import Settings
from lib.benchmark.support import resource_usage
from lib.benchmark.support.deployment import deploy
from lib.benchmark.support.suspension import is_suspended, wait_for_suspension
from perdure import Client, Pipeline, Run

_WORKFLOWS = 100_000
_TIMEOUT_SECONDS = 60


def run(settings: Settings) -> Result:
    count = settings.size(_WORKFLOWS)

    rounds = []
    for _ in settings.rounds("suspended"):
        with deploy(settings) as deployment, Client(deployment.server.address) as client:
            runs = client.start_many(
                Pipeline("suspended").stage("workflow", wait_then_echo, number) for number in range(count)
            )
            wait_for_suspension(client, steps=0)
            rounds.append(
                resource_usage.watch(settings, {"worker": deployment.worker, "server": deployment.server})
            )

            # The checks come last, so that the memory they take is not counted.
            _check_all_are_suspended(client, count)
            _check_oldest_and_newest_wake(runs)

    return Result(
        f"{count:,} workflows, all begun by one worker, wait for a signal; "
        f"watched for {resource_usage.watch_seconds(settings):g} s",
        figures=figures_of(rounds),
        notes=resource_usage.notes(settings),
    )


def _check_all_are_suspended(client: Client, count: int) -> None:
    suspended = sum(is_suspended(each, steps=0) for each in client.runs(limit=count))
    if suspended != count:
        raise RuntimeError(f"only {suspended} of {count} workflows are suspended")


def _check_oldest_and_newest_wake(runs: list[Run[Any]]) -> None:
    for number in {0, len(runs) - 1}:
        runs[number].signal("wake")
        if (result := runs[number].result(timeout=_TIMEOUT_SECONDS)) != number:
            raise RuntimeError(f"workflow {number} woke and gave {result!r}")

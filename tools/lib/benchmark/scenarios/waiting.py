"""Scenario: what a server costs while it has many waiting runs."""

from datetime import timedelta
from itertools import cycle, islice
from typing import Any

from lib.benchmark.handlers import echo
from lib.benchmark.results import Result, figures_of
from lib.benchmark.settings import Settings
from lib.benchmark.support import resource_usage
from lib.benchmark.support.deployment import deploy
from perdure import Client, Pipeline, Run, RunStatus, StageStatus

_RUNS = 100_000
_WAIT = timedelta(days=30)
_TIMEOUT_SECONDS = 60

_KINDS = {
    StageStatus.WAITING_FOR_SIGNAL: Pipeline("signal")
    .wait_for_signal("wait", timeout=_WAIT)
    .stage("then", echo, 1),
    StageStatus.WAITING_FOR_APPROVAL: Pipeline("approval").approval("wait").stage("then", echo, 2),
    StageStatus.SLEEPING: Pipeline("sleep").sleep("wait", _WAIT).stage("then", echo, 3),
}


def run(settings: Settings) -> Result:
    count = settings.size(_RUNS, least=len(_KINDS))

    rounds = []
    for _ in settings.rounds("waiting"):
        with deploy(settings) as deployment, Client(deployment.server.address) as client:
            runs = client.start_many(islice(cycle(_KINDS.values()), count))
            rounds.append(resource_usage.watch(settings, {"server": deployment.server}))

            # The checks come last, so that the memory they take is not counted.
            _check_none_has_ended(client)
            _check_each_kind_wakes(runs[: len(_KINDS)])

    return Result(
        f"{count:,} runs wait, a third each for a signal with a timeout, an approval and a sleep; "
        f"watched for {resource_usage.watch_seconds(settings):g} s",
        figures=figures_of(rounds),
        notes=resource_usage.notes(settings),
    )


def _check_none_has_ended(client: Client) -> None:
    if ended := client.runs(status=[status for status in RunStatus if status.is_terminal], limit=1):
        raise RuntimeError(f"a run that should be waiting has ended: {ended[0]}")


def _check_each_kind_wakes(runs: list[Run[Any]]) -> None:
    if (statuses := [each.view().stages["wait"].status for each in runs]) != list(_KINDS):
        raise RuntimeError(f"the three kinds of wait are {statuses}")

    for_signal, for_approval, sleeping = runs
    for_signal.signal("wait")
    for_approval.approve("wait")
    sleeping.skip("wait")

    if (results := [each.result(timeout=_TIMEOUT_SECONDS) for each in runs]) != [1, 2, 3]:
        raise RuntimeError(f"the woken runs gave {results}")

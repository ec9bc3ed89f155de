"""Scenario: what a step costs as a workflow's history grows, and what it takes to replay that history."""

import time
from typing import NamedTuple

from lib.benchmark.handlers import Tally, count_then_wait
from lib.benchmark.results import Figure, Result
from lib.benchmark.settings import Settings
from lib.benchmark.support.deployment import deploy
from lib.benchmark.support.suspension import wait_for_suspension
from lib.processes import Worker, wait_until
from perdure import Client, Run

_STEPS = 10_000
_WARM_UP_STEPS = 50
_TIMEOUT_SECONDS = 600


class _Times(NamedTuple):
    step_ms: float
    replay_seconds: float


def run(settings: Settings) -> Result:
    times: dict[int, list[_Times]] = {steps: [] for steps in settings.sizes(_STEPS, least=20)}

    for _ in settings.rounds("history"):
        for steps, samples in times.items():
            samples.append(_measure(settings, steps))

    short, long = (
        Figure(f"{steps:,} steps", "ms_per_step", [each.step_ms for each in samples])
        for steps, samples in times.items()
    )
    replays = [
        Figure(f"cold replay of {steps:,}", "seconds", [each.replay_seconds for each in samples])
        for steps, samples in times.items()
    ]
    return Result(
        "a workflow awaits no-op steps in sequence and then a signal, which a new worker takes",
        figures=[short, long, *replays],
        ratios=[long.over(short)],
        notes=["A cold replay is timed from the signal to the result, after the first worker is killed."],
    )


def _measure(settings: Settings, steps: int) -> _Times:
    with deploy(settings) as deployment, Client(deployment.server.address) as client:
        _wake(_start_and_suspend(client, _WARM_UP_STEPS), _WARM_UP_STEPS)

        suspended = _start_and_suspend(client, steps)
        _replace(deployment.worker, client)

        start = time.perf_counter()
        tally = _wake(suspended, steps)
        return _Times(tally.seconds / steps * 1000, time.perf_counter() - start)


def _start_and_suspend(client: Client, steps: int) -> Run[Tally]:
    started = client.start(count_then_wait, steps)
    wait_for_suspension(client, steps)
    return started


def _replace(worker: Worker, client: Client) -> None:
    known = {each.id for each in client.workers()}
    worker.kill()
    worker.start()
    wait_until(lambda: {each.id for each in client.workers()} - known, "the new worker to ask for work")


def _wake(suspended: Run[Tally], steps: int) -> Tally:
    suspended.signal("wake")
    tally = suspended.result(timeout=_TIMEOUT_SECONDS)

    if tally.count != steps:
        raise RuntimeError(f"a workflow of {steps} steps counted {tally.count}")
    return tally

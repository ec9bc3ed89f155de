"""Scenario: the standard workload on the worker of each language."""

from lib.benchmark import load
from lib.benchmark.results import Result, Samples, figures_of, ratio_of, samples_for
from lib.benchmark.settings import Settings, rotated
from lib.benchmark.support.cpu import cpu_seconds_of
from lib.benchmark.support.database import new_database
from lib.benchmark.support.deployment import engine_pids, wait_for_worker
from lib.benchmark.workload import IN_FLIGHT, STEPS
from lib.environment import ROOT
from lib.languages import LANGUAGES, conformance_worker, missing_program
from lib.processes import Process, Server

_COMPARED = ("steps_per_second", "latency_ms")


def run(settings: Settings) -> Result:
    commands = {each: conformance_worker(each) for each in LANGUAGES if not missing_program(each)}
    rounds = [_round(settings, commands, number) for number in settings.rounds("languages")]
    others = [language for language in commands if language != "Python"]

    return Result(
        f"pipelines of {STEPS} no-op steps with {IN_FLIGHT} in flight, on one worker of each language",
        figures=figures_of(rounds),
        ratios=[ratio_of(rounds, metric, language, "Python") for language in others for metric in _COMPARED],
        notes=[
            "The worker's CPU is averaged over the warm-up, the lone runs and the load. The total is the load's alone.",
            *(
                f"SKIPPED {each}: {missing_program(each)} is not installed."
                for each in LANGUAGES
                if each not in commands
            ),
        ],
    )


def _round(settings: Settings, commands: dict[str, list[str]], number: int) -> Samples:
    samples: Samples = {}
    for language in rotated(commands, number):
        samples |= samples_for(language, **_measure(settings, commands[language]))
    return samples


def _measure(settings: Settings, command: list[str]) -> dict[str, float]:
    with (
        new_database(settings.postgres) as db,
        Server(db) as server,
        Process(*command, env={"PERDURE_ADDRESS": server.address}, cwd=ROOT / "tools") as worker,
    ):
        wait_for_worker(server)

        at_start = cpu_seconds_of([worker.pid])
        pids = engine_pids(settings, server, worker)
        speed = load.drive(server.address, load.PIPELINE, settings.seconds, pids)
        worker_seconds = cpu_seconds_of([worker.pid]) - at_start

    return {
        **{metric: getattr(speed, metric) for metric in (*_COMPARED, "cpu_ms_per_step")},
        "worker_cpu_ms_per_step": worker_seconds / speed.steps_done * 1000,
    }

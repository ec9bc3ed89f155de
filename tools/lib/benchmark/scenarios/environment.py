"""Scenario: how long a test waits for an `Environment`, and for a long process on it."""

import json
import subprocess
import sys

from lib.benchmark.results import Result, Samples, figures_of
from lib.benchmark.settings import Settings
from lib.benchmark.support.long_process import DAYS_WITHOUT_POLLING
from lib.environment import ROOT

_DAYS = 30
_TIMEOUT_SECONDS = 600


def run(settings: Settings) -> Result:
    days = settings.size(_DAYS, least=DAYS_WITHOUT_POLLING + 1)
    rounds = [_time_in_a_fresh_process(settings, days) for _ in settings.rounds("environment")]
    return Result(
        f"a fresh Python runs {days} days of sleeps, an approval, a daily poll and a daily schedule",
        figures=figures_of(rounds),
    )


def _time_in_a_fresh_process(settings: Settings, days: int) -> Samples:
    command = [sys.executable, "-m", "lib.benchmark.support.environment_timing", str(days)]
    if settings.postgres:
        command.append(settings.postgres.new_database())

    output = subprocess.check_output(command, cwd=ROOT / "tools", timeout=_TIMEOUT_SECONDS)
    return {(subject, "seconds"): seconds for subject, seconds in json.loads(output).items()}

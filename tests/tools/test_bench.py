"""The benchmark runs, and reports what it should. Nothing here depends on speed."""

import json
import subprocess
import sys
from typing import Any

import pytest

from _environment import ROOT


def labels(figures: list[dict[str, Any]]) -> set[tuple[str, str]]:
    return {(figure["subject"], figure["metric"]) for figure in figures}


@pytest.mark.slow
def test_every_scenario_reports_its_figures_as_json() -> None:
    tiny = ["--repeats", "1", "--seconds", "0.2", "--scale", "0.001"]
    command = [sys.executable, str(ROOT / "tools" / "bench"), *tiny, "--db", "sqlite", "--no-peers", "--json"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    assert report["conditions"]["db"] == "sqlite"
    steps, idle, fanout = (report["scenarios"][name] for name in ("steps", "idle", "fanout"))
    signal, waiting, timers, environment = (
        report["scenarios"][name] for name in ("signal", "waiting", "timers", "environment")
    )
    history, gather, suspended = (report["scenarios"][name] for name in ("history", "gather", "suspended"))

    assert labels(steps["figures"]) == {
        (f"Perdure {kind}, SQLite", metric)
        for kind in ("pipeline", "workflow")
        for metric in (
            "steps_per_second",
            "latency_ms",
            "p99_latency_ms",
            "cpu_ms_per_step",
            "bytes_per_step",
        )
    }
    assert "SKIPPED Restate: --no-peers was given." in steps["notes"]

    assert labels(idle["figures"]) == {
        ("server", "resident_mib"),
        ("server", "percent_of_a_core"),
        ("worker", "resident_mib"),
        ("worker", "percent_of_a_core"),
    }

    assert labels(fanout["figures"]) == {("2 stages", "seconds"), ("20 stages", "seconds")}
    assert labels(fanout["ratios"]) == {("20 stages / 2 stages", "seconds")}

    assert labels(signal["figures"]) == {("after a signal", "latency_ms"), ("after a handler", "latency_ms")}
    assert labels(signal["ratios"]) == {("after a signal / after a handler", "latency_ms")}

    assert waiting["workload"].startswith("100 runs")
    assert labels(waiting["figures"]) == {("server", "resident_mib"), ("server", "percent_of_a_core")}

    assert timers["workload"].startswith("10 runs")
    assert labels(timers["figures"]) == {
        ("after timers", "stages_per_second"),
        ("ready", "stages_per_second"),
        ("due times", "spread_ms"),
    }
    assert labels(timers["ratios"]) == {("after timers / ready", "stages_per_second")}

    assert labels(environment["figures"]) == {
        ("import", "seconds"),
        ("start", "seconds"),
        ("4 days", "seconds"),
    }

    assert labels(history["figures"]) == {
        ("1 steps", "ms_per_step"),
        ("10 steps", "ms_per_step"),
        ("cold replay of 1", "seconds"),
        ("cold replay of 10", "seconds"),
    }
    assert labels(history["ratios"]) == {("10 steps / 1 steps", "ms_per_step")}

    assert labels(gather["figures"]) == {("10 steps", "seconds")}

    assert suspended["workload"].startswith("100 workflows")
    assert labels(suspended["figures"]) == labels(idle["figures"])

    for scenario in report["scenarios"].values():
        for figure in scenario["figures"] + scenario["ratios"]:
            [sample] = figure["samples"]
            assert figure["min"] == figure["median"] == figure["max"] == sample >= 0

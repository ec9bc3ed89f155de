"""Results as text or JSON, with the conditions that they were measured under."""

import json
import os
import platform
import tempfile
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

import psutil

from lib.benchmark.results import Figure, Result
from lib.benchmark.settings import Settings


def as_json(settings: Settings, results: Mapping[str, Result]) -> str:
    scenarios = {
        name: {
            "workload": result.workload,
            "figures": [_summary(figure) for figure in result.figures],
            "ratios": [_summary(ratio) for ratio in result.ratios],
            "notes": result.notes,
        }
        for name, result in results.items()
    }
    return json.dumps({"conditions": _conditions(settings), "scenarios": scenarios}, indent=2)


def heading(settings: Settings) -> str:
    conditions = ", ".join(f"{name} {value}" for name, value in _conditions(settings).items())
    return f"{conditions}\nEach figure is the median of the rounds, then (lowest to highest)."


def table(scenario: str, result: Result) -> str:
    lines = result.summary or _line_for_each_figure(result)
    return "\n".join(["", f"== {scenario}: {result.workload}", *lines, *result.notes])


def _line_for_each_figure(result: Result) -> list[str]:
    rows = [(figure, "") for figure in result.figures] + [(ratio, "x") for ratio in result.ratios]
    subject_width = max(len(figure.subject) for figure, _ in rows)
    metric_width = max(len(figure.metric) for figure, _ in rows)

    lines = []
    for figure, suffix in rows:
        label = f"{figure.subject:{subject_width}}  {figure.metric:{metric_width}}"
        spread = f"{rounded(min(figure.samples))} to {rounded(max(figure.samples))}"
        lines.append(f"{label}  {rounded(figure.median):>7}{suffix:1}  ({spread})")
    return lines


def rounded(number: float) -> str:
    decimals = 0 if number >= 100 else 1 if number >= 10 else 2
    return f"{number:,.{decimals}f}"


def _summary(figure: Figure) -> dict[str, object]:
    return {
        "subject": figure.subject,
        "metric": figure.metric,
        "median": figure.median,
        "min": min(figure.samples),
        "max": max(figure.samples),
        "samples": figure.samples,
    }


def _conditions(settings: Settings) -> dict[str, object]:
    return {
        "perdure": version("perdure"),
        "db": settings.db or "sqlite (both in steps and bystander)",
        "repeats": settings.repeats,
        "seconds": settings.seconds,
        "scale": settings.scale,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "filesystem": _data_filesystem(),
    }


def _data_filesystem() -> str:
    """Return the type of the filesystem that contains the databases.

    A commit costs nothing on tmpfs, which many systems mount at /tmp, so a reader needs the filesystem's type to
    compare figures.
    """
    folder = Path(tempfile.gettempdir()).resolve()
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((kinds[path] for path in (folder, *folder.parents) if path in kinds), "unknown")

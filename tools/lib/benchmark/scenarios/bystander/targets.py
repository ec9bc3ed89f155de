"""The targets for waits, memory and growth, and the report of which measurements miss them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lib.benchmark.scenarios.bystander.harness import Metrics

# The metrics of one part of a load on one database, keyed by the load's size: "tenth" or "full".
Row = dict[str, Metrics]

_CEILINGS = {"worst_wait_seconds": 0.5, "server_peak_mb": 500}


class _Growth(NamedTuple):
    # The highest acceptable ratio of the metric at full size to the metric at a tenth of the size.
    most: float
    # A measurement below this value is rounded up to it, since a ratio of two amounts near zero is only noise.
    resolution: float


_ABOUT_TENFOLD, _BOUNDED = 15, 3
_GROWTHS = {
    "cpu_seconds": _Growth(_ABOUT_TENFOLD, 0.05),
    "stored_mb": _Growth(_ABOUT_TENFOLD, 0.1),
    "kept_rows": _Growth(_BOUNDED, 100),
    "largest_wal_mb": _Growth(_BOUNDED, 30),
}

_COLUMNS = {"worst_wait_seconds": ".2f", "server_peak_mb": ",.0f", "cpu_seconds": ".2f", "seconds": ".1f"}


def growth(row: Row) -> Metrics:
    """For each metric in `_GROWTHS`, return its value at the load's full size divided by its value at a tenth."""
    tenth, full = row.get("tenth", {}), row.get("full", {})
    return {
        metric: max(full[metric], aim.resolution) / max(tenth[metric], aim.resolution)
        for metric, aim in _GROWTHS.items()
        if metric in tenth and metric in full
    }


def misses(row: Row, sizes: Sequence[str]) -> list[str]:
    unmeasured = [f"it has no figures at the size '{size}'" for size in sizes if size not in row]
    too_high = [
        f"{metric} is {worst:,.2f}, over {ceiling:g}"
        for metric, ceiling in _CEILINGS.items()
        if (worst := max(metrics[metric] for metrics in row.values())) > ceiling
    ]
    too_steep = [
        f"{metric} grows {ratio:.1f} times, over {_GROWTHS[metric].most:g}"
        for metric, ratio in growth(row).items()
        if ratio > _GROWTHS[metric].most
    ]
    return unmeasured + too_high + too_steep


def conclusion(rows: Mapping[str, Row], sizes: Sequence[str] = ()) -> list[str]:
    """Name each part that misses an aim. So does a part that lacks one of `sizes`, because its load failed."""
    missed = [
        f"MISSED {subject}: {'; '.join(found)}"
        for subject, row in rows.items()
        if (found := misses(row, sizes))
    ]
    return [*missed, f"{len(rows) - len(missed)} of the {len(rows)} parts that were measured meet the aims."]


def table(rows: Mapping[str, Row]) -> list[str]:
    """Return the table's lines. A cell shows a metric at a tenth of the size, at full size, and any growth ratio."""
    lines = [["tenth / full", *_COLUMNS, ""]]
    for subject, row in rows.items():
        own = [metric for metric in next(iter(row.values())) if metric not in _COLUMNS]
        cells = [_cell(row, metric, form) for metric, form in _COLUMNS.items()]
        lines.append([subject, *cells, ", ".join(f"{metric} {_cell(row, metric, ',.1f')}" for metric in own)])

    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def _cell(row: Row, metric: str, form: str) -> str:
    figures = (format(row[size][metric], form) if size in row else "-" for size in ("tenth", "full"))
    ratio = growth(row).get(metric)
    return " / ".join(figures) + ("" if ratio is None else f" ({ratio:.1f}x)")

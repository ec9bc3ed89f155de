"""The longer runs of the `steps` result, as an SVG chart."""

from collections.abc import Iterator
from html import escape

from lib.benchmark.report import rounded
from lib.benchmark.results import Figure, Result
from lib.benchmark.scenarios.steps import LATENCY, RATE, subject_of
from lib.benchmark.workload import MANY_STEPS

# The chart has no background, so each colour must be readable on a white page and on a dark page.
_ACCENT = "#2f81f7"
_GREY = "#737d8a"

_PANELS = [(RATE, "Steps a second", "higher is better"), (LATENCY, "Latency, ms", "lower is better")]

_LABELS_WIDTH = 215
_PANEL_WIDTH = 290
_LONGEST_BAR = 220
_TOP = 34
_ROW_HEIGHT = 25
_BAR_HEIGHT = 15
_NOTE_HEIGHT = 16


def svg(result: Result) -> str:
    suffix = subject_of("", MANY_STEPS)
    figures = {
        (figure.subject.removesuffix(suffix), figure.metric): figure
        for figure in result.figures
        if figure.subject.endswith(suffix)
    }
    names = sorted({name for name, _ in figures}, key=lambda name: -figures[name, RATE].median)

    note = (
        f"Runs of {MANY_STEPS} steps. Bars are medians, and whiskers go from the lowest round to the highest."
    )

    parts = [
        _text(_LABELS_WIDTH - 10, _middle(row), name, f'text-anchor="end" {_emphasis(name)}')
        for row, name in enumerate(names)
    ]
    for number, (metric, title, hint) in enumerate(_PANELS):
        left = _LABELS_WIDTH + number * _PANEL_WIDTH
        parts += _panel(left, title, hint, [figures[name, metric] for name in names])

    note_top = _middle(len(names)) + 8
    parts.append(_text(_LABELS_WIDTH, note_top, note, 'font-size="11"'))

    width, height = _LABELS_WIDTH + len(_PANELS) * _PANEL_WIDTH, note_top + _NOTE_HEIGHT
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'role="img" font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{_GREY}">'
    )
    return "\n".join([opening, f"<title>{escape(result.workload)}</title>", *parts, "</svg>\n"])


def _panel(left: int, title: str, hint: str, figures: list[Figure]) -> Iterator[str]:
    yield (
        f'<text x="{left}" y="20"><tspan font-size="14" font-weight="bold">{title}</tspan>'
        f'<tspan dx="8" font-size="11">{hint}</tspan></text>'
    )
    yield f'<path d="M{left} {_TOP}v{len(figures) * _ROW_HEIGHT}" stroke="{_GREY}" opacity="0.5"/>'

    unit = _LONGEST_BAR / max(max(figure.samples) for figure in figures)
    for row, figure in enumerate(figures):
        middle = _middle(row)
        low, high = left + min(figure.samples) * unit, left + max(figure.samples) * unit
        colour, opacity = (_ACCENT, 0.7) if _is_ours(figure.subject) else (_GREY, 0.4)

        yield (
            f'<rect x="{left}" y="{middle - _BAR_HEIGHT / 2}" width="{figure.median * unit:.1f}" '
            f'height="{_BAR_HEIGHT}" rx="2" fill="{colour}" opacity="{opacity}"/>'
        )
        yield (
            f'<path d="M{low:.1f} {middle - 4}v8m0 -4H{high:.1f}m0 -4v8" '
            f'fill="none" stroke="{colour}" stroke-width="1.5"/>'
        )
        yield _text(high + 7, middle, rounded(figure.median), _emphasis(figure.subject))


def _text(x: float, middle: int, words: str, attributes: str) -> str:
    return f'<text x="{x:.1f}" y="{middle + 4.5}" {attributes}>{escape(words)}</text>'


def _middle(row: int) -> int:
    return _TOP + row * _ROW_HEIGHT + _ROW_HEIGHT // 2


def _emphasis(name: str) -> str:
    return f'fill="{_ACCENT}" font-weight="bold"' if _is_ours(name) else ""


def _is_ours(name: str) -> bool:
    return name.startswith("Perdure")

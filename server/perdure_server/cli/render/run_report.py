"""What `perdure show` says of a run: why it waits or failed, its stages, and what to do next."""

import re
import textwrap
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text

from perdure import ErrorView, RunSummary
from perdure._shared.limits import DEFAULT_STREAM
from perdure_server.cli.key_queue import KeyQueue
from perdure_server.cli.outline_reader import Outline
from perdure_server.cli.render.next_steps import Commands, Suggestion, next_steps
from perdure_server.cli.render.output import coloured, escaped, local_time, pairs, table
from perdure_server.cli.render.stage_tree import by_status, stage_tree
from perdure_server.wording import compact_duration, counted, shortened

_HEADLINE_LENGTH = 300
_ERROR_LINES = 20
_RUNS_NAMED = 3
_STREAMS_NAMED = 10
_SHELL_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|[^ ])+""")


class Waiters(NamedTuple):
    """Who waits for a run: the runs behind its key, and the names of the calls that it has not read."""

    runs: KeyQueue
    calls: set[str]


def report(
    outline: Outline,
    waiters: Waiters,
    streams: list[str],
    commands: Commands,
    width: int | None,
    *,
    in_full: bool,
) -> Iterator[Text]:
    yield from headline(outline.run)
    yield Text()
    facts = _facts(outline, waiters, _streams(streams, commands))
    yield from table(None, ([Text(name, "dim"), fact] for name, fact in facts.items() if fact), width)
    yield Text()
    yield from stage_tree(outline, width)
    if not outline.is_whole:
        yield Text(f"These are {len(outline.stages)} of its stages; --all shows every one.", "dim")
    if outline.run.error and _is_too_long_for_headline(outline.run.error):
        yield from failure(outline.run, in_full=in_full)
    yield from advice(outline, commands)


def headline(run: RunSummary) -> list[Text]:
    """Return the run's status with the reasons for it.

    There can be two reasons, since an open run can have failed in one branch and be waiting in another.
    """
    reasons = [run.waiting_on] if run.waiting_on else []
    if run.error:
        message = shortened(run.error.message, _HEADLINE_LENGTH)
        reasons.append(f"stage {run.failed_stage!r} failed with {run.error.code}: {message}")

    first, *others = reasons or [f"after {_age(run)}"]
    return [
        Text.assemble(coloured(run.status), "  ", escaped(first), style="bold"),
        *(Text(" " * (len(run.status) + 2) + escaped(reason), "bold") for reason in others),
    ]


def progress(outline: Outline) -> str:
    """Return how many of the stages have ended, and how many have each status."""
    total = sum(outline.totals.values())
    ended = sum(count for status, count in outline.totals.items() if status.is_terminal)
    return f"{ended:,} of {total:,} ended: {by_status(outline.totals)}"


def failure(run: RunSummary, *, in_full: bool = False) -> Iterator[Text]:
    """Yield the traceback of the run's error, or its message if it has no traceback."""
    if (error := run.error) is None:
        return

    lines = (error.traceback or error.message).rstrip("\n").split("\n")
    yield Text()
    yield Text(escaped(f"Stage {run.failed_stage!r} failed with {error.code}:"), "bold")
    if not in_full and len(lines) > _ERROR_LINES:
        yield Text(f"  … {counted(len(lines) - _ERROR_LINES, 'line')} more; show --all has them", "dim")
        lines = lines[-_ERROR_LINES:]
    yield from (Text(f"  {escaped(line)}") for line in lines)


def advice(
    outline: Outline, commands: Commands, *, most: int | None = None, width: int | None = None
) -> list[Text]:
    """Return the "Next" section, which lists the commands that would move the run on.

    A caller that cuts its lines off gives their `width`. A suggestion that is longer then takes several lines, so
    that its command can still be pasted and its warning can be read.
    """
    suggestions = [Suggestion(*map(escaped, each)) for each in next_steps(outline, commands)[:most]]
    lines = table(
        None,
        ([Text(f"  {command}", "cyan"), Text(f"# {purpose}", "dim")] for command, purpose in suggestions),
    )
    if width is not None and any(line.cell_len > width for line in lines):
        lines = [line for each in suggestions for line in _folded(each, width)]
    return [Text(), Text("Next", "bold"), *lines] if lines else []


def _folded(suggestion: Suggestion, width: int) -> Iterator[Text]:
    """Yield the purpose as a comment, and then the command, with a backslash wherever it goes on in the next line."""
    for part in textwrap.wrap(suggestion.purpose, max(width - len("  # "), 1)):
        yield Text(f"  # {part}", "dim")

    first, *words = _SHELL_WORD.findall(suggestion.command)
    line = f"  {first}"
    for word in words:
        if cell_len(f"{line} {word} \\") > width:
            yield Text(f"{line} \\", "cyan")
            line = "   "
        line += f" {word}"
    yield Text(line, "cyan")


def stream_names(names: list[str]) -> str:
    return ", ".join(names[:_STREAMS_NAMED]) + (" and more" if names[_STREAMS_NAMED:] else "")


def _streams(names: list[str], commands: Commands) -> str:
    if not names:
        return ""
    command = commands.on_run("stream", *([] if DEFAULT_STREAM in names else names[:1]))
    return f"{stream_names(names)} ({command})"


def _is_too_long_for_headline(error: ErrorView) -> bool:
    return bool(error.traceback) or "\n" in error.message or len(error.message) > _HEADLINE_LENGTH


def _facts(outline: Outline, waiters: Waiters, streams: str) -> dict[str, str | None]:
    run = outline.run
    return {
        "Run": run.id,
        "Name": run.name,
        "Method": run.method,
        "Key": run.key,
        "Idempotency key": run.idempotency_key,
        "Labels": pairs(run.labels),
        "Started": local_time(run.created_at) + ("" if run.ended_at else f", {_age(run)} ago"),
        "Ended": f"{local_time(run.ended_at)}, after {_age(run)}" if run.ended_at else None,
        "Schedule": f"{run.schedule}, for {local_time(run.scheduled_for)}" if run.scheduled_for else None,
        "Needs": _versions(outline),
        "Waits behind": run.waiting_behind,
        "Behind it": _behind(waiters.runs),
        "Successor": run.successor and f"{run.successor}, which got its unread signals",
        "Unread signals": _unread(outline, waiters.calls),
        "Context": _context(outline),
        "Streams": streams,
        "Stages": progress(outline),
    }


def _age(run: RunSummary) -> str:
    return compact_duration(((run.ended_at or datetime.now(UTC)) - run.created_at).total_seconds())


def _versions(outline: Outline) -> str:
    return ", ".join(
        f"version {version} of workflow {name!r}"
        for name, versions in outline.versions.items()
        for version in versions
    )


def _behind(queue: KeyQueue) -> str:
    if not queue.runs:
        return ""
    if not queue.is_whole:
        return f"{counted(len(queue.runs), 'run')} or more, of which the newest is {queue.runs[-1].id}"
    named, others = ", ".join(run.id for run in queue.runs[:_RUNS_NAMED]), queue.runs[_RUNS_NAMED:]
    return f"{named} and {len(others):,} more" if others else named


def _unread(outline: Outline, calls: set[str]) -> str:
    # Calls come first, so that shortening the list keeps the names for which a caller is waiting.
    marked = [f"call {name}" for name in outline.unread_signals if name in calls]
    names = shortened(", ".join(marked + [name for name in outline.unread_signals if name not in calls]))
    return f"{outline.run.unread_signal_count:,} ({names})" if names else ""


def _context(outline: Outline) -> str:
    shown = pairs({key: shortened(preview) for key, preview in outline.values.items()})
    others = outline.value_count - len(outline.values)
    return f"{shown} and {others:,} more" if others else shown

"""Collects the starts of one key into windows. A window is a stored run, which each new start puts off."""

import json
from itertools import groupby
from math import inf
from operator import itemgetter

from perdure._shared import limits, truncation, validation
from perdure._shared.errors import InvalidRequest
from perdure.v1.pipeline_pb2 import Debounce
from perdure_server.core import hints
from perdure_server.core.coordination.store import CoordinationStore
from perdure_server.core.decision import DecisionContext
from perdure_server.core.graph import transitions
from perdure_server.core.model.admission import Window
from perdure_server.core.model.run import Run
from perdure_server.core.payloads import Payload, PayloadKey
from perdure_server.core.runs import labels, run_context
from perdure_server.core.runs.starting import PreparedRun

# A start rewrites only the window's last segment, so its cost does not grow with the window.
_SEGMENT_BYTES = 4 * limits.KIB
# The most that a list's hints take for one pair of a count and an item's hints, besides those hints.
_PAIR_BYTES = 20


def take_inputs(prepared: PreparedRun, rules: Debounce) -> list[str]:
    """Return the input of each of the start's stages. With `keep_all`, check it and remove it from the plan."""
    inputs = [each.input_json for each in prepared.planned]
    if not rules.keep_all:
        return inputs
    item, prepared.planned[0].input_json = inputs[0] or "null", ""
    size = validation.check_json(f"[{item}]", "the input, in a list,")
    validation.check_size(size + _hints_size(item), limits.HINTED_PAYLOAD_BYTES, "the input, with its hints,")
    return [item]


def fits(run: Run, prepared: PreparedRun, inputs: list[str], rules: Debounce) -> bool:
    """Return whether the start can join the run's window: the window is open, has room, and has the same stages."""
    window, new = run.window, prepared.run
    if window is None or not run.is_waiting or window.is_full or window.keeps_all != rules.keep_all:
        return False
    if (run.priority, run.result_position) != (new.priority, new.result_position):
        return False
    if [stage.spec for stage in run.stages.values()] != [each.spec.data for each in prepared.planned]:
        return False

    try:
        run_context.check(run, prepared.patch)
        labels.check(run, new.labels)
    except InvalidRequest:
        return False
    if not window.keeps_all:
        return True
    size = window.json_size + truncation.size_of(inputs[0]) + 1
    return size <= limits.PAYLOAD_BYTES and (
        size + window.hints_size + _hints_size(inputs[0]) <= limits.HINTED_PAYLOAD_BYTES
    )


def open_window(
    run: Run, inputs: list[str], rules: Debounce, store: CoordinationStore, ctx: DecisionContext
) -> None:
    run.window = Window(rules.keep_all)
    _count_start(run, run.window, inputs, rules, store, ctx)


def join(
    run: Run,
    prepared: PreparedRun,
    inputs: list[str],
    rules: Debounce,
    store: CoordinationStore,
    ctx: DecisionContext,
) -> None:
    """Add a start that `fits`. Its labels and its context are laid over those of the earlier starts."""
    assert run.window is not None
    run_context.apply(run, prepared.patch, ctx)
    labels.apply(run, prepared.run.labels, (), ctx)
    if not run.window.keeps_all:
        for stage, text in zip(run.stages.values(), inputs, strict=True):
            transitions.save_input(run, stage, text, ctx)
            ctx.touch(run, stage)
    _count_start(run, run.window, inputs, rules, store, ctx)


def mark_full(run: Run, ctx: DecisionContext) -> None:
    """Let no more starts join the run's window, and so let the run begin as soon as it is its turn."""
    if run.window is not None and run.is_waiting:
        run.window.is_full, run.starts_at = True, min(run.starts_at, ctx.now)
        ctx.follow_up(run)


def close(run: Run, store: CoordinationStore, ctx: DecisionContext) -> None:
    """Give the run the list of its window's inputs, if it keeps them all. The run is beginning, or has ended."""
    if (window := run.window) is None:
        return
    if window.keeps_all:
        segments = [store.payload(_segment_key(run, number)) for number in range(window.segment_count)]
        pairs = [pair for segment in segments for pair in json.loads(hints.of(segment))]
        merged = [(sum(count for count, _ in same), each) for each, same in groupby(pairs, itemgetter(1))]
        text = hints.attach(
            f"[{','.join(segment[1:-1] for segment in segments)}]",
            f"list{_compact(merged)}" if any(each for _, each in merged) else "",
        )
        transitions.save_input(run, store.with_stages(run).stages[0], text, ctx)
        for number, segment in enumerate(segments):
            ctx.changes.dropped_segments[run.id, number] = len(segment)
    run.window = None
    ctx.touch(run)


def _count_start(
    run: Run,
    window: Window,
    inputs: list[str],
    rules: Debounce,
    store: CoordinationStore,
    ctx: DecisionContext,
) -> None:
    if window.keeps_all:
        _append(run, window, inputs[0], store, ctx)
    window.start_count += 1

    longest = rules.longest_seconds if rules.HasField("longest_seconds") else inf
    run.starts_at = min(ctx.now + rules.quiet_seconds, run.created_at + longest)
    ctx.follow_up(run)
    if rules.HasField("count") and window.start_count >= rules.count:
        mark_full(run, ctx)


def _append(run: Run, window: Window, item: str, store: CoordinationStore, ctx: DecisionContext) -> None:
    """Add an input to the last segment, which is a JSON list. A segment's hints are its pairs of a count and hints."""
    if window.segment_count and window.segment_size < _SEGMENT_BYTES:
        segment = store.payload(_segment_key(run, window.segment_count - 1))
        text, pairs = f"{segment[:-1]},{item}]", json.loads(hints.of(segment))
    else:
        window.segment_count += 1
        text, pairs = f"[{item}]", []

    if pairs and pairs[-1][1] == hints.of(item):
        pairs[-1][0] += 1
    else:
        pairs.append([1, hints.of(item)])
        window.hints_size += _hints_size(item)

    segment = hints.attach(text, _compact(pairs))
    window.segment_size = hints.size_with(segment)
    window.json_size += truncation.size_of(item) + 1
    ctx.store(_segment_key(run, window.segment_count - 1), segment)


def _segment_key(run: Run, number: int) -> PayloadKey:
    return (run.id, number, Payload.SEGMENT.value)


def _hints_size(item: str) -> int:
    return len(json.dumps(hints.of(item))) + _PAIR_BYTES


def _compact(pairs: object) -> str:
    return json.dumps(pairs, separators=(",", ":"))

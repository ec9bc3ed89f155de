"""The pipelines that the callers start.

A run's number determines its pipeline, and its right result follows from that number and the signals that the run
received.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from lib.chaos.handlers import (
    COUNTED_STEPS,
    Output,
    add,
    counting,
    fan_out,
    flaky,
    gathering,
    listening,
    scarce,
)
from perdure import Pipeline, Policy

CONCURRENCY = 4
POLICY = Policy("scarce", handler=scarce, concurrency=CONCURRENCY)


class Job(NamedTuple):
    pipeline: Pipeline
    # The right result, without what the signals add to it.
    base: int
    signals: Sequence[Output] = ()
    # How many times each signal's value counts in the result, in the order of the waits.
    weights: Sequence[int] = ()

    def result(self, taken: Sequence[Output]) -> int:
        return self.base + sum(
            weight * signal["value"] for weight, signal in zip(self.weights, taken, strict=False)
        )


def job(number: int) -> Job:
    return SHAPES[number % len(SHAPES)](number)


def _chain(n: int) -> Job:
    return Job(Pipeline("chain").stage("a", add, _given(n)).stage("b", add, []).stage("c", add, []), n + 3)


def _diamond(n: int) -> Job:
    pipeline = Pipeline("diamond").stage("top", add, _given(n))
    pipeline.stage("left", add, [], depends_on=["top"]).stage("right", add, [], depends_on=["top"])
    return Job(pipeline.stage("bottom", add, [], depends_on=["left", "right"]), 2 * n + 5)


def _appending(n: int) -> Job:
    return Job(Pipeline("appending").stage("fan", fan_out, _given(n)).stage("join", add, []), 4 * n + 8)


def _retrying(n: int) -> Job:
    return Job(Pipeline("retrying").stage("a", flaky, _given(n)).stage("b", add, []), n + 2)


def _limited(n: int) -> Job:
    return Job(Pipeline("limited").stage("a", scarce, _given(n)).stage("b", add, []), n + 2)


def _signalled(n: int) -> Job:
    pipeline = Pipeline("signalled").stage("a", add, _given(n)).wait_for_signal("go")
    return Job(pipeline.stage("b", add, [], depends_on=["a", "go"]), n + 2, _given(n), [1])


def _gathering(n: int) -> Job:
    return Job(Pipeline("gathering").stage("flow", gathering, _given(n)), 2 * n + 3)


def _counting(n: int) -> Job:
    return Job(Pipeline("counting").stage("flow", counting, _given(n)), n + COUNTED_STEPS)


def _listening(n: int) -> Job:
    return Job(Pipeline("listening").stage("flow", listening, _given(n)), 2 * n + 3, _given(n, n + 1), [2, 1])


def _given(*values: int) -> list[Output]:
    return [{"value": value} for value in values]


SHAPES: list[Callable[[int], Job]] = [
    _chain,
    _diamond,
    _appending,
    _retrying,
    _limited,
    _signalled,
    _gathering,
    _listening,
    _counting,
]

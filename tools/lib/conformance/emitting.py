"""Builds the input of the handler `emit`, and reads what it has emitted."""

from typing import Any

from lib.conformance.assertions import WAIT_SECONDS
from lib.conformance.harness import Harness
from perdure import Retry, Run

Step = dict[str, Any]

FAIL: Step = {"do": "fail"}


def emit(value: Any, **fields: str) -> Step:
    return {"do": "emit", "value": value, **fields}


def flood(count: int, width: int) -> Step:
    return {"do": "flood", "count": count, "width": width}


def save(value: Any) -> Step:
    return {"do": "save", "value": value}


def start(harness: Harness, *attempts: list[Step]) -> Run[Any]:
    """Start a run of the handler `emit`, which may make one attempt for each list of steps."""
    return harness.run("emit", list(attempts), retry=Retry(len(attempts) - 1, interval=0.01))


def values(run: Run[Any], stream: str = "output") -> list[Any]:
    """Return the values of a stream, once its run has ended."""
    run.wait(WAIT_SECONDS)
    return [chunk.value for chunk in run.stream(stream, timeout=WAIT_SECONDS)]

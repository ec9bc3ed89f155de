"""The assertions and waits that the checks use."""

import reprlib
from collections.abc import Callable
from typing import Any, TypeVar

from lib.processes import wait_until
from perdure import ErrorView, Run, RunView, StageView

T = TypeVar("T")

# How long a check waits for a condition. It is long enough for a slow machine, since no check measures speed.
WAIT_SECONDS = 20

_short = reprlib.Repr()
_short.maxstring = _short.maxother = _short.maxlong = 200


class CheckFailed(Exception):
    """The worker did not do what the protocol requires."""


class CheckSkipped(Exception):
    """The check concerns something optional, which the worker does not have."""


def expect(found: object, wanted: object, what: str) -> None:
    if found != wanted:
        raise CheckFailed(f"{what}: expected {_short.repr(wanted)}, but found {_short.repr(found)}")


def eventually(condition: Callable[[], T | None], what: str, seconds: float = WAIT_SECONDS) -> T:
    return wait_until(condition, what, seconds)


def ended(run: Run[Any], seconds: float = WAIT_SECONDS) -> RunView:
    try:
        return run.wait(seconds)
    except TimeoutError:
        raise CheckFailed(f"the run did not end: {run.view().waiting_on}") from None


def result(run: Run[Any]) -> Any:
    ended(run)
    return run.result()


def only_stage(view: RunView) -> StageView:
    return next(iter(view.stages.values()))


def error_of(view: RunView) -> ErrorView:
    if view.error is None:
        raise CheckFailed(f"the run should have failed, but is {view.status}")
    return view.error


def outcomes(view: RunView) -> list[str | None]:
    """Return the outcome of each attempt of the run's first stage. A running attempt has None."""
    return [attempt.outcome for attempt in only_stage(view).attempts]

"""`Retry`, `Poll` and `Debounce`, which are the values of options, and `AwaitApproval`, which a handler returns."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from perdure._definitions.arguments import (
    Duration,
    names,
    optional_seconds,
    seconds,
    whole_number,
)
from perdure._payloads.codec import PLAIN
from perdure._shared.enums import ErrorCode
from perdure._shared.errors import InvalidRequest, type_name
from perdure._shared.limits import COMMENT_BYTES
from perdure._shared.truncation import cut
from perdure._shared.validation import check_text
from perdure.v1 import pipeline_pb2


@dataclass(frozen=True)
class Retry:
    """Says when a failed stage runs again. `max_retries=4` allows five attempts.

    The delay before retry n is `interval` times 1 (fixed backoff), n (linear) or 2**(n-1) (exponential). With
    `jitter`, the delay varies by 20% either way. It is capped at `max_interval`, which by default is the larger of
    300 s and 30 intervals.

    `on` limits retries to the given error codes and exception classes. A class matches its subclasses too, and may
    also be given by its name.
    """

    max_retries: int = 3
    interval: Duration = 1
    backoff: Literal["fixed", "linear", "exponential"] = "exponential"
    max_interval: Duration | None = None
    jitter: bool = True
    on: Iterable[str | type[BaseException]] | type[BaseException] | None = None

    def __post_init__(self) -> None:
        if self.on is not None:
            object.__setattr__(self, "on", _retried_names(self.on))


def _retried_names(on: Any) -> tuple[str, ...]:
    """Convert `Retry.on` to the error codes and class names that the server compares with a failure."""
    listed: list[Any] = []
    for each in on if isinstance(on, Iterable) and not isinstance(on, str) else [on]:
        if not (isinstance(each, type) and issubclass(each, BaseException)):
            listed.append(each)
            continue

        # A class that is defined in a script is sent without its module, because the module is `__main__`
        # here but has another name in a worker that imports the script.
        listed.append(each.__name__ if each.__module__ == "__main__" else type_name(each))
        # A timeout that the server enforces has no exception class, so it is matched by its code.
        if issubclass(TimeoutError, each):
            listed.append(ErrorCode.TIMEOUT.value)
    return tuple(names(set(listed) if isinstance(on, set | frozenset) else listed, "retry.on"))


@dataclass(frozen=True)
class Poll:
    """Runs a handler again every `interval` (at least 1 s) until its output meets a condition.

    - `path` selects a value in the output. It is dotted, and numbers index lists, as in "parcels.0.state".
    - `equals` is what that value must be. Numbers are compared by value, and anything else as text, ignoring case.
      Without `equals`, any value will do except None, False, a blank string, [] and {}.
    - `timeout` counts from the first attempt. When it passes, the stage fails with TIMEOUT.
    - `min_attempts` is how many times the handler must have returned before the condition is checked.
    """

    path: str | None = None
    equals: str | float | bool | None = None
    interval: Duration = 10
    timeout: Duration = 300
    min_attempts: int = 1


@dataclass(frozen=True)
class AwaitApproval:
    """Return this from a handler to make its stage wait for a person's approval.

    `message` is shown to that person. The handler does not run again: the decision becomes the stage's output.
    """

    message: str = ""
    timeout: Duration | None = None


def approval_message(message: str | None, timeout: Duration | None) -> pipeline_pb2.Approval:
    return pipeline_pb2.Approval(
        message=cut(str(message or ""), COMMENT_BYTES), timeout_seconds=optional_seconds(timeout, "timeout")
    )


def poll_message(poll: Poll, field: str) -> pipeline_pb2.Poll:
    if not isinstance(poll, Poll):
        raise InvalidRequest(f"{field} must be a Poll, such as Poll(path='state'), not {type(poll).__name__}")
    if poll.path is not None:
        check_text(poll.path, "poll.path")

    equals = None
    if poll.equals is not None:
        text = PLAIN.encode(poll.equals, "poll.equals")
        if text[0] in "[{":
            raise InvalidRequest(
                "poll.equals must be a string, number or boolean; reach into the output by path"
            )
        equals = PLAIN.decode(text, "poll.equals") if text[0] == '"' else text

    return pipeline_pb2.Poll(
        path=poll.path,
        equals=equals,
        interval_seconds=seconds(poll.interval, "poll.interval"),
        timeout_seconds=seconds(poll.timeout, "poll.timeout"),
        min_attempts=whole_number(poll.min_attempts, "poll.min_attempts"),
    )


def retry_message(retry: Retry, field: str) -> pipeline_pb2.Retry:
    if not isinstance(retry, Retry):
        raise InvalidRequest(
            f"{field} must be a Retry, such as Retry(max_retries=3), not {type(retry).__name__}"
        )
    if retry.backoff not in ("fixed", "linear", "exponential"):
        raise InvalidRequest(f"retry.backoff must be fixed, linear or exponential, not {retry.backoff!r}")

    return pipeline_pb2.Retry(
        # In the protocol an empty `on` means every code, so "retry on nothing" is sent as zero retries.
        max_retries=0 if retry.on == () else whole_number(retry.max_retries, "retry.max_retries"),
        interval_seconds=seconds(retry.interval, "retry.interval"),
        backoff=f"BACKOFF_{retry.backoff.upper()}",
        max_interval_seconds=optional_seconds(retry.max_interval, "retry.max_interval"),
        jitter=bool(retry.jitter),
        on=None if retry.on is None else _retried_names(retry.on),
    )


@dataclass(frozen=True)
class Debounce:
    """Collects the starts of one key that come close together into one run.

    The run begins after `quiet` with no new start, or `longest` after the first start, or at `count` starts. With
    `keep="last"` its input is that of the last start. With `keep="all"` it is the list of all their inputs, in order.
    """

    quiet: Duration
    longest: Duration | None = None
    count: int | None = None
    keep: Literal["last", "all"] = "last"


def debounce_message(debounce: Debounce) -> pipeline_pb2.Debounce:
    if not isinstance(debounce, Debounce):
        raise InvalidRequest(
            f"debounce must be a Debounce, such as Debounce(quiet=10), not {type(debounce).__name__}"
        )
    if debounce.keep not in ("last", "all"):
        raise InvalidRequest(f"debounce.keep must be 'last' or 'all', not {debounce.keep!r}")
    return pipeline_pb2.Debounce(
        quiet_seconds=seconds(debounce.quiet, "debounce.quiet"),
        longest_seconds=optional_seconds(debounce.longest, "debounce.longest"),
        count=None if debounce.count is None else whole_number(debounce.count, "debounce.count"),
        keep_all=debounce.keep == "all",
    )

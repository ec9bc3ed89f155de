"""The options of stages and handlers."""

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
    """When a failed stage runs again. `max_retries=4` allows five executions.

    The delay before retry n is `interval` times 1 (fixed), n (linear) or 2**(n-1) (exponential). It varies
    by 20% either way with `jitter`, and is capped at `max_interval`, by default the larger of 300 s and
    30 intervals. `on` narrows retries to those error codes and exception classes. A class matches its
    subclasses too, and may also be given by its name.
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
    listed: list[Any] = []
    for each in on if isinstance(on, Iterable) and not isinstance(on, str) else [on]:
        if not (isinstance(each, type) and issubclass(each, BaseException)):
            listed.append(each)
            continue

        # A script's classes have another module's name in a worker that imports it.
        listed.append(each.__name__ if each.__module__ == "__main__" else type_name(each))
        # The server's own timeouts have no exception.
        if issubclass(TimeoutError, each):
            listed.append(ErrorCode.TIMEOUT.value)
    return tuple(names(set(listed) if isinstance(on, set | frozenset) else listed, "retry.on"))


@dataclass(frozen=True)
class Poll:
    """Runs a handler again every `interval` (at least 1 s) until its output meets a condition.

    `path` is dotted, with numbers indexing lists. `equals` is compared with the value there as text, ignoring
    case, or by value if that is a number. Without it, any value will do but None, False, a blank string, [] and
    {}. The condition is not looked at before `min_attempts` fetches. `timeout` counts from the first attempt,
    and fails the stage with TIMEOUT.
    """

    path: str | None = None
    equals: str | float | bool | None = None
    interval: Duration = 10
    timeout: Duration = 300
    min_attempts: int = 1


@dataclass(frozen=True)
class AwaitApproval:
    """Return this from a handler to make its stage wait for a person. The handler does not run again."""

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
        # On the wire no codes means all codes, so "retry on nothing" is said another way.
        max_retries=0 if retry.on == () else whole_number(retry.max_retries, "retry.max_retries"),
        interval_seconds=seconds(retry.interval, "retry.interval"),
        backoff=f"BACKOFF_{retry.backoff.upper()}",
        max_interval_seconds=optional_seconds(retry.max_interval, "retry.max_interval"),
        jitter=bool(retry.jitter),
        on=None if retry.on is None else _retried_names(retry.on),
    )

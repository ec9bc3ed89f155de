"""The checks that the SDK and the server both make of a request. Each raises `InvalidRequest`."""

import json
import re
from collections.abc import Mapping
from itertools import accumulate
from typing import NoReturn

from perdure._shared import limits
from perdure._shared.errors import InvalidRequest, TooLarge
from perdure._shared.truncation import quoted, size_of
from perdure.v1 import pipeline_pb2, worker_service_pb2

BAD_PAGE_TOKEN = "page_token must be empty, or come from the previous page"

CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
JSON_STRING = r'"(?:[^"\\]++|\\.)*+"'
_UNITS = ((1024 * limits.MIB, "GiB"), (limits.MIB, "MiB"), (limits.KIB, "KiB"), (1, "B"))


def check_size(size: int, limit: int, field: str) -> None:
    if size > limit:
        unit, name = next(each for each in _UNITS if limit >= each[0])
        is_payload = limit in (limits.PAYLOAD_BYTES, limits.HINTED_PAYLOAD_BYTES)
        advice = "; send large data as a Blob" if is_payload else ""
        raise TooLarge(
            f"{field} is {size} bytes, over the limit of {limit} bytes ({limit // unit} {name}){advice}"
        )


def check_count(count: int, limit: int, field: str) -> None:
    if count > limit:
        raise InvalidRequest(f"{field}: {count} is over the limit of {limit}")


def check_text(text: str, field: str) -> None:
    """Check the type, length and characters of a name, a key or a label's value. It may be empty."""
    if not isinstance(text, str):
        raise InvalidRequest(f"{field} must be a string, not {type(text).__name__}")
    if len(text) > limits.NAME_LENGTH:
        raise InvalidRequest(f"{field} has {len(text)} characters, over the limit of {limits.NAME_LENGTH}")
    if found := CONTROL_CHARACTERS.search(text):
        raise InvalidRequest(f"{field} has a control character or lone surrogate, {found[0]!a}")


def check_name(name: str, field: str) -> None:
    check_text(name, field)
    if not name.strip():
        raise InvalidRequest(f"{field} must not be blank")


def check_digest(digest: str, field: str) -> None:
    if digest and not (len(digest) <= 16 and digest.isascii() and digest.isprintable()):
        raise InvalidRequest(f"{field} must be at most 16 printable ASCII characters")


def check_labels(labels: Mapping[str, str]) -> None:
    check_count(len(labels), limits.LABELS, "labels")
    for key, value in labels.items():
        check_name(key, "labels: a key")
        check_text(value, f"labels[{quoted(key)}]")


def check_seconds(seconds: float, field: str, *, zero_allowed: bool = False) -> None:
    if not 0 <= seconds <= limits.LONGEST_SECONDS or (seconds == 0 and not zero_allowed):
        least = "at least 0" if zero_allowed else "more than 0"
        raise InvalidRequest(f"{field} must be {least} seconds and at most 100 years, not {seconds:g}")


def check_attempt_options(options: pipeline_pb2.Stage | worker_service_pb2.HandlerOffer) -> None:
    """Check the options that a stage and a handler's defaults have in common."""
    if options.HasField("timeout_seconds"):
        check_seconds(options.timeout_seconds, "timeout")
    if options.HasField("progress_timeout_seconds"):
        check_seconds(options.progress_timeout_seconds, "progress_timeout")
    if options.HasField("retry"):
        _check_retry(options.retry)
    if options.HasField("poll"):
        _check_poll(options.poll)


def poll_interval(poll: pipeline_pb2.Poll) -> float:
    return max(poll.interval_seconds, 1) if poll.HasField("interval_seconds") else 10


def poll_timeout(poll: pipeline_pb2.Poll) -> float:
    return poll.timeout_seconds if poll.HasField("timeout_seconds") else 300


def _check_poll(poll: pipeline_pb2.Poll) -> None:
    check_seconds(poll.interval_seconds, "poll.interval", zero_allowed=True)
    interval, timeout = poll_interval(poll), poll_timeout(poll)
    check_seconds(timeout, "poll.timeout")
    if timeout < interval:
        raise InvalidRequest(f"poll.timeout ({timeout:g}) is below poll.interval ({interval:g})")
    if poll.HasField("min_attempts") and poll.min_attempts < 1:
        raise InvalidRequest(f"poll.min_attempts must be at least 1, not {poll.min_attempts}")

    check_size(size_of(poll.equals), limits.COMMENT_BYTES, "poll.equals")
    if poll.HasField("path"):
        check_path(poll.path, "poll.path")


def check_path(path: str, field: str) -> None:
    check_text(path, field)
    steps = path.split(".")
    if steps[0] == "$" or any(not step.strip() or "[" in step for step in steps):
        raise InvalidRequest(f"{field} must be dotted, as in 'parcels.0.state', not {path!r}")


def _check_retry(retry: pipeline_pb2.Retry) -> None:
    if retry.max_retries < 0:
        raise InvalidRequest(f"retry.max_retries must be at least 0, not {retry.max_retries}")
    if retry.backoff not in pipeline_pb2.Backoff.values():
        raise InvalidRequest(f"retry.backoff must be fixed, linear or exponential, not {retry.backoff}")

    interval = retry.interval_seconds if retry.HasField("interval_seconds") else 1
    check_seconds(interval, "retry.interval", zero_allowed=True)
    if retry.HasField("max_interval_seconds"):
        check_seconds(retry.max_interval_seconds, "retry.max_interval", zero_allowed=True)
        if retry.max_interval_seconds < interval:
            raise InvalidRequest(
                f"retry.max_interval ({retry.max_interval_seconds:g}) is below retry.interval ({interval:g})"
            )

    check_count(len(retry.on), limits.LABELS, "retry.on")
    for code in retry.on:
        check_name(code, "retry.on: a code")


def _refuse_constant(word: str) -> NoReturn:
    raise ValueError(f"{word} is not a JSON number")


# Numbers are left unconverted: any size is valid JSON, and converting a huge one is slow.
_SYNTAX = json.JSONDecoder(parse_int=len, parse_float=len, parse_constant=_refuse_constant)
_NOT_A_BRACKET = re.compile(rf'{JSON_STRING}|[^\[\]{{}}"]+')
_DEPTH_CHANGE = {"[": 1, "{": 1, "]": -1, "}": -1}


def check_json(text: str, field: str, limit: int = limits.PAYLOAD_BYTES) -> int:
    """Check a payload without interpreting it, and return its size in bytes."""
    size = size_of(text)
    check_size(size, limit, field)

    try:
        _SYNTAX.decode(text)
    except ValueError as error:
        raise InvalidRequest(f"{field} is not valid JSON: {error}") from None
    except RecursionError:
        raise InvalidRequest(
            f"{field} is nested far deeper than the limit of {limits.PAYLOAD_DEPTH}"
        ) from None

    if size > limits.PAYLOAD_DEPTH and text.count("[") + text.count("{") > limits.PAYLOAD_DEPTH:
        brackets = _NOT_A_BRACKET.sub("", text)
        depth = max(accumulate(map(_DEPTH_CHANGE.__getitem__, brackets)), default=0)
        if depth > limits.PAYLOAD_DEPTH:
            raise InvalidRequest(f"{field} is nested {depth} deep, over the limit of {limits.PAYLOAD_DEPTH}")
    return size


def check_streamed(count: int, size: int) -> None:
    """Check the number and the size of all the chunks of one attempt."""
    check_size(size, limits.STREAMED_BYTES, "all that the attempt has emitted")
    if count > limits.CHUNKS:
        raise TooLarge(f"the attempt has emitted more than the limit of {limits.CHUNKS} chunks")


def page_number(page_token: str) -> int:
    """Return the position that a numeric page token stands for. The first page's token is empty."""
    if not re.fullmatch("[0-9]{0,9}", page_token):
        raise InvalidRequest(BAD_PAGE_TOKEN)
    return int(page_token or 0)


def check_key_options(pipeline: pipeline_pb2.Pipeline) -> None:
    """Check a start's key, and the options that need one."""
    given = {
        "if_open": bool(pipeline.if_open),
        "signal": pipeline.HasField("signal"),
        "debounce": pipeline.HasField("debounce"),
    }
    if not pipeline.key:
        for option in filter(given.get, given):
            raise InvalidRequest(f"{option} needs a key, which says what runs it concerns")
        return

    check_name(pipeline.key, "key")
    if pipeline.if_open not in pipeline_pb2.IfOpen.values():
        raise InvalidRequest(f"if_open must be fail, use, queue or replace, not {pipeline.if_open}")
    if given["signal"]:
        check_name(pipeline.signal.name, "the signal's name")
    if given.pop("debounce"):
        given["delay"] = bool(pipeline.delay_seconds)
        for option in filter(given.get, given):
            raise InvalidRequest(
                f"{option} does not go with debounce, which decides when each start's run begins"
            )
        check_debounce(pipeline.debounce)
        if pipeline.debounce.keep_all and not (len(pipeline.stages) == 1 and pipeline.stages[0].handler):
            raise InvalidRequest("keep='all' needs one handler or workflow, to which it can give the inputs")


def check_debounce(debounce: pipeline_pb2.Debounce) -> None:
    check_seconds(debounce.quiet_seconds, "debounce.quiet", zero_allowed=True)
    if debounce.HasField("longest_seconds"):
        check_seconds(debounce.longest_seconds, "debounce.longest")
        if debounce.longest_seconds < debounce.quiet_seconds:
            raise InvalidRequest(
                f"debounce.longest ({debounce.longest_seconds:g}) is below debounce.quiet ({debounce.quiet_seconds:g})"
            )
    if debounce.HasField("count") and debounce.count < 1:
        raise InvalidRequest(f"debounce.count must be at least 1, not {debounce.count}")

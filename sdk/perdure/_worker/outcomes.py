"""Converts what a handler returned or raised into a result. Even a malformed exception can be reported."""

import signal
import subprocess
import traceback
from collections.abc import Sequence
from typing import Any

from perdure._context.context import Context
from perdure._context.outbox import RESULT_BYTES
from perdure._definitions.arguments import optional_seconds
from perdure._definitions.options import AwaitApproval, approval_message
from perdure._payloads.codec import PLAIN, Codec, without_shortened_values
from perdure._shared import limits, truncation, validation
from perdure._shared.enums import ErrorCode
from perdure._shared.errors import Failure, InvalidRequest, TooLarge, Unavailable, UnfitInput, type_name
from perdure._worker.attempt import released
from perdure.v1 import worker_service_pb2 as wire

_FRAMES = 30

# The error code for an exception that is not a `Failure`. The first class that matches decides.
_CODES: list[tuple[type[BaseException], ErrorCode]] = [
    (TooLarge, ErrorCode.PAYLOAD_TOO_LARGE),
    (InvalidRequest, ErrorCode.VALIDATION_ERROR),
    (TimeoutError, ErrorCode.TIMEOUT),
    (ConnectionError, ErrorCode.TRANSPORT_UNAVAILABLE),
    (Unavailable, ErrorCode.TRANSPORT_UNAVAILABLE),
]


class DescribedError(Exception):
    """Stands for an exception that a handler raised in a child process, which has already made a result of it."""

    def __init__(self, result: wire.Result, name: str, is_unexpected: bool, is_from_signal: bool) -> None:
        super().__init__(result.failure.traceback or result.failure.message)
        self.result = result
        self.name = name
        self.is_unexpected = is_unexpected
        self.is_from_signal = is_from_signal


class HandBack(Exception):
    """Says that the attempt has done nothing, and that its stage is to be leased again without using a retry."""


def success(output: Any, codec: Codec, context: Context) -> wire.Result:
    """Return the result of a handler that returned. Raise `InvalidRequest` if its output or changes can't be sent."""
    if isinstance(output, AwaitApproval):
        outcome = wire.Success(await_approval=approval_message(output.message, output.timeout))
    else:
        packed = codec.pack(output, "output")
        packed.check_size("output")
        outcome = wire.Success(output_json=packed.json, output_hints=packed.hints)

    if context._appended:
        outcome.append.extend(context._appended)
    result = wire.Result(success=outcome, patch=context._patch())
    if context._progress_of_success:
        result.notes.progress_json = context._progress_of_success
    if context._appended and (size := result.ByteSize()) > RESULT_BYTES:
        raise InvalidRequest(
            f"the result with its appended stages is {size} bytes, over the limit of {RESULT_BYTES}; "
            "ctx.spawn has no such limit"
        )
    return result


def failure(error: BaseException, context: Context) -> wire.Result:
    """Return the result of a handler that raised. Its changes to the context are sent only with a `Failure`."""
    if isinstance(error, DescribedError):
        return error.result
    if isinstance(error, HandBack):
        return released()
    if not isinstance(_main_error(error), Failure):
        return wire.Result(failure=describe(error))

    try:
        return wire.Result(failure=describe(error), patch=context._patch())
    except InvalidRequest as problem:
        return wire.Result(failure=describe(error, dropped=problem))


def name_of(error: BaseException) -> str:
    return error.name if isinstance(error, DescribedError) else type(error).__name__


def is_unexpected(error: BaseException) -> bool:
    """Return whether the error is a crash, rather than a deliberate `Failure` or a refused payload."""
    if isinstance(error, DescribedError):
        return error.is_unexpected
    return not isinstance(_main_error(error), Failure | InvalidRequest)


def is_subprocess_stopped_by_signal(error: BaseException) -> bool:
    """Return whether the error says that SIGINT or SIGTERM ended a subprocess, directly or under a shell."""
    if isinstance(error, DescribedError):
        return error.is_from_signal
    error = _main_error(error)
    return isinstance(error, subprocess.CalledProcessError) and any(
        error.returncode in (-number, 128 + number) for number in (signal.SIGINT, signal.SIGTERM)
    )


def describe(error: BaseException, dropped: Exception | None = None) -> wire.Failure:
    """Convert an exception to a `Failure` message. `dropped` is why a part of the result could not be sent."""
    report = wire.Failure(
        traceback=truncation.cut(without_shortened_values(_traceback(error)), limits.TRACEBACK_BYTES)
    )
    error = _main_error(error)
    message = _text(error)
    report.exception_types.extend(_type_names(error))

    if isinstance(error, Failure):
        try:
            _add_failure_fields(error, report)
        except Exception as problem:
            dropped = problem
    else:
        report.code = next(
            (code for kind, code in _CODES if isinstance(error, kind)), ErrorCode.UNHANDLED_EXCEPTION
        )
        if not isinstance(error, InvalidRequest):
            message = f"{type(error).__name__}: {message}".removesuffix(": ")

    if dropped is not None:
        message += f" (part of this failure was dropped: {_text(dropped)})"
    report.message = truncation.cut(without_shortened_values(message), limits.ERROR_MESSAGE_BYTES)
    return report


def _main_error(error: BaseException) -> BaseException:
    """Return the error to report. Of an exception group, that is the first `Failure`, or else the first error."""
    while isinstance(error, BaseExceptionGroup):
        error = (error.subgroup(Failure) or error).exceptions[0]
    return error


def _type_names(error: BaseException) -> Sequence[str]:
    """Return the names of the error's class and its bases.

    If the error is a step's failure that a workflow did not catch, return the names of the exception that the
    step's handler raised.
    """
    if isinstance(error, Failure) and error._exception_types is not None:
        # `UnfitInput` is left out, because it was the step's input that was invalid, and not the workflow's.
        return [name for name in error._exception_types if name != type_name(UnfitInput)]
    return [type_name(kind) for kind in type(error).__mro__ if issubclass(kind, BaseException)]


def _add_failure_fields(error: Failure, report: wire.Failure) -> None:
    """Copy a `Failure`'s fields. The most important go first, since an invalid field loses the fields after it."""
    report.code = truncation.cut(str(getattr(error.code, "value", error.code)), 4 * limits.NAME_LENGTH)
    if error.retryable is not None:
        report.retryable = bool(error.retryable)
    if (retry_after := optional_seconds(error.retry_after, "retry_after")) is not None:
        report.retry_after_seconds = retry_after
    if error.details is not None:
        details = PLAIN.encode(error.details, "details")
        validation.check_size(truncation.size_of(details), limits.ERROR_DETAILS_BYTES, "details")
        report.details_json = details


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(the error has no readable text)"


def _traceback(error: BaseException) -> str:
    """Format the traceback from the first frame outside the SDK. It is empty if there is no such frame."""
    frame = error.__traceback__
    while frame is not None and frame.tb_frame.f_globals.get("__name__", "").startswith("perdure._"):
        frame = frame.tb_next

    if frame is None:
        return ""
    return "".join(traceback.format_exception(type(error), error, frame, limit=-_FRAMES))

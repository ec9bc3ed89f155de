"""Turns a failure into a stored error, and decides whether and when its stage runs again."""

from random import Random

from google.protobuf import json_format

from perdure._shared import limits, truncation, validation
from perdure._shared.enums import ErrorCode
from perdure._shared.errors import InvalidRequest, TooLarge
from perdure.v1 import pipeline_pb2, run_pb2
from perdure.v1.worker_service_pb2 import Failure
from perdure_server.core.decision import DecisionContext
from perdure_server.core.model.run import Run
from perdure_server.core.model.stage import STAGE_BYTES, Stage
from perdure_server.core.payloads import Payload

# When this many of a stage's leases have expired, the attempt fails with LEASE_LOST.
MAX_LEASE_LOSSES = 10
_MAX_EXCEPTION_TYPES = 16
# Once a run's stages take this many bytes of memory beyond `STAGE_BYTES` each, new errors are kept in memory only as
# summaries.
_FULL_ERRORS_BYTES = 32 * limits.MIB
_SUMMARY_BYTES = 200

_NEVER_RETRIED = frozenset(
    {
        ErrorCode.VALIDATION_ERROR,
        ErrorCode.MISSING_REQUIRED_DATA,
        ErrorCode.BUSINESS_REJECTED,
        ErrorCode.INVALID_STATE,
        ErrorCode.PAYLOAD_TOO_LARGE,
    }
)


def from_refusal(error: InvalidRequest) -> Failure:
    """Return the failure for an attempt whose result or request the server found invalid."""
    code = ErrorCode.PAYLOAD_TOO_LARGE if isinstance(error, TooLarge) else ErrorCode.VALIDATION_ERROR
    return Failure(code=code, message=str(error))


def describe(failure: Failure) -> run_pb2.Error:
    """Convert a worker's failure to an error of bounded size. Invalid parts are cut or dropped, never refused."""
    code = as_name(failure.code) or ErrorCode.HANDLER_FAILED
    final = code in _NEVER_RETRIED or (failure.HasField("retryable") and not failure.retryable)

    message, details = failure.message, failure.details_json
    if details:
        try:
            validation.check_json(details, "details", limits.ERROR_DETAILS_BYTES)
        except InvalidRequest as error:
            message, details = f"{message} (dropped: {error})", ""

    return run_pb2.Error(
        code=code,
        message=truncation.cut(message, limits.ERROR_MESSAGE_BYTES),
        traceback=truncation.cut(failure.traceback, limits.TRACEBACK_BYTES),
        disposition=run_pb2.DISPOSITION_TERMINAL if final else run_pb2.DISPOSITION_RETRYABLE,
        details_json=details,
        exception_types=[
            name[: limits.NAME_LENGTH] for name in failure.exception_types[:_MAX_EXCEPTION_TYPES]
        ],
    )


def as_name(text: str) -> str:
    """Make a worker's text fit to be stored and searched as a name: short, and with no control characters."""
    return truncation.cut_name(validation.CONTROL_CHARACTERS.sub("?", text))


def stored(failure: Failure) -> bytes:
    """Return the failure as a serialized `Error`, which is how a stage or an attempt keeps it."""
    return describe(failure).SerializeToString()


def set_error(run: Run, stage: Stage, stored_error: bytes, ctx: DecisionContext) -> None:
    """Set a stage's error. In a run that takes much memory, keep a summary and store the whole as a payload."""
    if run.stage_bytes - run.stage_count * STAGE_BYTES < _FULL_ERRORS_BYTES:
        stage.error, stage.error_size = stored_error, 0
        return

    error = run_pb2.Error.FromString(stored_error)
    summary = run_pb2.Error(
        code=error.code, message=truncation.cut(error.message, _SUMMARY_BYTES), disposition=error.disposition
    )
    text = json_format.MessageToJson(error, indent=None)
    stage.error, stage.error_size = summary.SerializeToString(), len(text)
    ctx.store_for_stage(run, stage, Payload.ERROR, text)


def from_payload(text: str) -> run_pb2.Error:
    return json_format.Parse(text, run_pb2.Error())


def max_retries(retry: pipeline_pb2.Retry) -> int:
    return retry.max_retries if retry.HasField("max_retries") else 3


def allows(retry: pipeline_pb2.Retry, error: run_pb2.Error, retries_used: int) -> bool:
    """Return whether this retry option permits another attempt after this error."""
    return (
        error.disposition == run_pb2.DISPOSITION_RETRYABLE
        and retries_used < max_retries(retry)
        and (not retry.on or not _names_of(error).isdisjoint(retry.on))
    )


def _names_of(error: run_pb2.Error) -> set[str]:
    """Return the names that `Retry.on` can match: the error's code, and its classes with and without modules."""
    return {error.code, *error.exception_types, *(name.rpartition(".")[2] for name in error.exception_types)}


def retry_delay(retry: pipeline_pb2.Retry, number: int, failure: Failure, random: Random) -> float:
    """Return the seconds to wait before the retry with this number, which counts from 1."""
    # NaN fails the comparison, and so counts as not given.
    if failure.HasField("retry_after_seconds") and failure.retry_after_seconds >= -limits.LONGEST_SECONDS:
        return min(max(failure.retry_after_seconds, 0), limits.LONGEST_SECONDS)

    base = retry.interval_seconds if retry.HasField("interval_seconds") else 1.0
    cap = retry.max_interval_seconds if retry.HasField("max_interval_seconds") else max(300, 30 * base)
    if retry.backoff == pipeline_pb2.BACKOFF_FIXED:
        delay = base
    elif retry.backoff == pipeline_pb2.BACKOFF_LINEAR:
        delay = base * number
    else:
        delay = base * 2.0 ** min(number - 1, 100)

    # The cap is applied before the jitter as well as after it. Otherwise all long delays would equal the cap exactly,
    # and those retries would happen together.
    delay = min(delay, cap)
    if retry.jitter or not retry.HasField("jitter"):
        delay *= random.uniform(0.8, 1.2)
    return min(delay, cap)


def loss_delay(losses: int, lease_seconds: float, random: Random) -> float:
    """Return the seconds to wait after a stage has lost this many leases.

    There is no wait after the first loss. Later waits are random over a wide range, so that a stage that crashes
    its worker stops running together with the innocent stages that lost their leases in the same crash.
    """
    return random.uniform(0, lease_seconds * min(losses - 1, 4))

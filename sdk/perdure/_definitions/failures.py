"""Rebuilds the exception for an error that was stored: that of a step, or the refusal of a call."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from perdure._payloads.codec import PLAIN
from perdure._shared import limits
from perdure._shared.enums import ErrorCode
from perdure._shared.errors import (
    Conflict,
    Failure,
    InvalidRequest,
    NotFound,
    RunCancelled,
    RunFailed,
    type_name,
)
from perdure.v1 import run_pb2

# What a client would raise for the same request.
_REQUEST_ERRORS: dict[int, Any] = {
    run_pb2.REQUEST_ERROR_INVALID_REQUEST: InvalidRequest,
    run_pb2.REQUEST_ERROR_NOT_FOUND: NotFound,
    run_pb2.REQUEST_ERROR_CONFLICT: Conflict,
    run_pb2.REQUEST_ERROR_RUN_FAILED: RunFailed,
    run_pb2.REQUEST_ERROR_RUN_CANCELLED: RunCancelled,
}


def failure_of(error: run_pb2.Error, rules: int = limits.WORKFLOW_RULES) -> Failure:
    """Return the `Failure`, as the subclass that was raised if this process has that class.

    For a timeout it is also a `TimeoutError`. For a request to another run it is also what a client would have raised.
    """
    kind: Any = _known_class(error) if rules > 1 else Failure
    if rules > 1 and error.code == ErrorCode.TIMEOUT:
        kind = _mixed(kind, TimeoutError)
    if error.request_error in _REQUEST_ERRORS:
        kind = _mixed(kind, _REQUEST_ERRORS[error.request_error])

    # A subclass may take other arguments, so no `__init__` is called.
    failure: Failure = kind.__new__(kind)
    failure.args, failure.message = (error.message,), error.message
    failure.code = ErrorCode.__members__.get(error.code, error.code)
    failure.retryable, failure.retry_after = error.disposition == run_pb2.DISPOSITION_RETRYABLE, None
    failure.details = PLAIN.decode(error.details_json or "null", "details")
    if error.run_id:
        vars(failure).update(run_id=error.run_id, stage=error.stage)
    return failure


def _known_class(error: run_pb2.Error) -> type[Failure]:
    """Find the subclass of `Failure` that was raised, among the loaded classes. No module is imported.

    A class from a script is matched without its module, which is `__main__` in only one of the two processes.
    """
    loaded = list(_subclasses(Failure)) if error.exception_types else []
    for name in error.exception_types:
        namesakes = [kind for kind in loaded if kind.__name__ == name.rpartition(".")[2]]
        found = [kind for kind in namesakes if type_name(kind) == name] or [
            kind for kind in namesakes if "__main__" in (kind.__module__, name.partition(".")[0])
        ]
        if found:
            return found[-1]
    return Failure


def _subclasses(kind: type[Failure]) -> Iterator[type[Failure]]:
    for subclass in kind.__subclasses__():
        if subclass.__module__ != __name__:
            yield subclass
            yield from _subclasses(subclass)


@lru_cache(maxsize=256)
def _mixed(kind: Any, other: Any) -> Any:
    return kind if issubclass(kind, other) else type(kind.__name__, (kind, other), {"__module__": __name__})

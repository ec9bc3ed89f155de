"""Converts a model provider's errors to failures that say whether to retry, and that contain no API key."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic_ai import exceptions as errors
from pydantic_ai.agent import AbstractAgent

from perdure._shared.enums import ErrorCode
from perdure._shared.errors import Failure
from perdure.agents._records import AgentErrorCode

TRANSIENT_CODES = [
    ErrorCode.RATE_LIMIT_EXCEEDED,
    ErrorCode.UPSTREAM_ERROR,
    ErrorCode.TRANSPORT_UNAVAILABLE,
    ErrorCode.TIMEOUT,
]

# The first class that matches gives the code. If none matches, the error's HTTP status decides.
_BY_KIND: list[tuple[type[Exception], str]] = [
    (errors.ModelQuotaExceededError, AgentErrorCode.MODEL_REJECTED),
    (errors.ModelRateLimitError, ErrorCode.RATE_LIMIT_EXCEEDED),
    (errors.ModelAuthenticationError, AgentErrorCode.MODEL_UNAUTHORIZED),
    (errors.ModelRequestRejectedError, AgentErrorCode.MODEL_REJECTED),
    (errors.ModelTimeoutError, ErrorCode.TIMEOUT),
    (errors.ModelRequestTimeout, ErrorCode.TIMEOUT),
    (errors.ModelConnectionError, ErrorCode.TRANSPORT_UNAVAILABLE),
]
_BY_STATUS: dict[int, str] = {
    401: AgentErrorCode.MODEL_UNAUTHORIZED,
    403: AgentErrorCode.MODEL_UNAUTHORIZED,
    408: ErrorCode.TIMEOUT,
    409: ErrorCode.UPSTREAM_ERROR,
    429: ErrorCode.RATE_LIMIT_EXCEEDED,
}
_SHORTEST_KEY = 8


@contextmanager
def as_failures(agent: AbstractAgent[Any, Any], *, may_quote: bool = True) -> Iterator[None]:
    """Raise a provider's error as a `Failure`, without chaining it, since a provider may quote the API key.

    Known keys are masked in the message. Without `may_quote`, the provider's message is left out altogether.
    """
    try:
        yield
    except (errors.ModelAPIError, errors.UnexpectedModelBehavior, errors.FallbackExceptionGroup) as error:
        members = error.exceptions if isinstance(error, ExceptionGroup) else [error]
        main_error = next((each for each in members if _code(each) in TRANSIENT_CODES), members[0])

        code, message = _code(main_error), str(main_error)
        if isinstance(main_error, errors.ModelAPIError) and (
            not may_quote or code == AgentErrorCode.MODEL_UNAUTHORIZED
        ):
            status = getattr(main_error, "status_code", type(main_error).__name__)
            message = f"model {main_error.model_name!r} gave {status}"
        for key in _keys(agent.model):
            message = message.replace(key, "[REDACTED]")
        raise Failure(
            message, code, code in TRANSIENT_CODES, getattr(main_error, "retry_after", None)
        ) from None


def _code(error: Exception) -> str:
    if code := next((code for kind, code in _BY_KIND if isinstance(error, kind)), None):
        return code
    if isinstance(error, errors.ModelHTTPError) and error.status_code < 500:
        return _BY_STATUS.get(error.status_code, AgentErrorCode.MODEL_REJECTED)
    return (
        ErrorCode.UPSTREAM_ERROR
        if isinstance(error, errors.ModelAPIError)
        else AgentErrorCode.MODEL_MISBEHAVED
    )


def _keys(model: Any) -> list[str]:
    """Return the API keys to mask, longest first: those in the environment, and those of every underlying model's
    client.
    """
    found: list[Any] = [value for name, value in os.environ.items() if name.endswith(("_KEY", "_TOKEN"))]
    unvisited = [model]
    while unvisited:
        model = unvisited.pop()
        found.append(getattr(getattr(model, "client", None), "api_key", None))
        unvisited += filter(None, [getattr(model, "wrapped", None), *getattr(model, "models", ())])
    return sorted(
        (key for key in found if isinstance(key, str) and len(key) >= _SHORTEST_KEY), key=len, reverse=True
    )

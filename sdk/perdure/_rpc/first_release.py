"""Keeps this SDK from relying on what the first release's server would silently ignore.

Every later server refuses a request that it does not fully understand, so only the first release needs this
care. That server is recognised by its lack of the RPC `GetServerInfo`. A worker always asks before it leases.
A client asks only before its first request that uses one of the newer features.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from perdure._shared.errors import InvalidRequest, PerdureError
from perdure._shared.status_codes import NO_SUCH_METHOD

_WITH_SEEN_VERSION = {"CancelRun", "ResumeRun", "RerunStage", "SkipStage", "DeleteRun"}
_CAUSES = ("failed_step", "failed_type", "failed_place")

# For each of a client's RPCs that can carry a `Retry`: the messages in its request that have the field `retry`.
_WITH_RETRY: dict[str, Callable[[Any], Iterable[Any]]] = {
    "StartRun": lambda request: request.pipeline.stages,
    "StartRuns": lambda request: (stage for each in request.requests for stage in each.pipeline.stages),
    "PutSchedule": lambda request: request.pipeline.stages,
    "ExtendRun": lambda request: request.stages,
    "PutPolicy": lambda request: [request.policy],
}

# Matches "ValueError" and "httpx.HTTPError", but not an error code such as "UPSTREAM_ERROR".
_CLASS_NAME = re.compile(r"(.+\.)?_*[A-Z]\w*[a-z]\w*")


def ignored_feature(method: str, request: Any) -> str | None:
    """Name what the first release's server would ignore in a client's request, if anything."""
    if method in _WITH_SEEN_VERSION and request.HasField("seen_version"):
        return "seen_version"
    if (method == "StartRun" and request.pipeline.key) or (method == "ListRuns" and request.key):
        return "key="
    if method == "ListRuns" and (request.stalled or any(map(request.HasField, _CAUSES))):
        return "that filter"
    if method == "PutPolicy" and request.policy.HasField("open_runs"):
        return "open_runs"
    for each in _WITH_RETRY[method](request) if method in _WITH_RETRY else ():
        if each.HasField("retry") and any(map(_CLASS_NAME.fullmatch, each.retry.on)):
            return "exception classes in Retry(on=)"
        if getattr(each, "queue", ""):
            return "queue="
    return None


@contextmanager
def refusing_first_release(feature: str) -> Iterator[None]:
    """Wrap a call of `GetServerInfo`. If the server lacks that RPC, raise an error that names the feature."""
    try:
        yield
    except PerdureError as error:
        if not str(error).startswith(NO_SUCH_METHOD):
            raise
        raise InvalidRequest(
            f"the server is of Perdure's first release, which would ignore {feature}; upgrade the server first"
        ) from None

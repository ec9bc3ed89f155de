"""Builds the request for a signed address, which `run.url` and `ctx.url` share."""

from perdure._definitions.arguments import Duration, optional_seconds
from perdure._shared import validation
from perdure._shared.errors import InvalidRequest
from perdure.v1.web_service_pb2 import SignUrlRequest


def request_for(
    run_id: str, signal: str | None, stream: str | None, expires_in: Duration | None
) -> SignUrlRequest:
    if (signal is None) == (stream is None):
        raise InvalidRequest("an address allows one thing, so give either signal= or stream=")
    validation.check_name(signal if signal is not None else stream or "", "the name")
    seconds = optional_seconds(expires_in, "expires_in")
    return SignUrlRequest(run_id=run_id, signal=signal, stream=stream, expires_in_seconds=seconds)

"""Makes and checks the addresses that allow one thing with no API key."""

import hmac
import json
from datetime import UTC, datetime
from math import ceil
from typing import Literal, NamedTuple, Self
from urllib.parse import quote, urlencode

from perdure._shared import validation
from perdure._shared.errors import Forbidden, InvalidRequest
from perdure.v1.web_service_pb2 import SignUrlRequest
from perdure_server.store.queries import keys
from perdure_server.views.reader import ViewReader

_DEFAULT_SECONDS = {"signals": 30 * 86400, "streams": 86400}


class Grant(NamedTuple):
    """What an address allows. Each field is as the address spells it."""

    app: str
    run_id: str
    kind: Literal["signals", "streams"]
    name: str
    expires: str

    @classmethod
    def asked_by(cls, app: str, request: SignUrlRequest, now: float) -> Self:
        if (what := request.WhichOneof("allows")) is None:
            raise InvalidRequest("an address needs the name of a signal or of a stream")
        validation.check_name(name := getattr(request, what), f"the {what}'s name")
        if name in (".", ".."):
            raise InvalidRequest(f"an address can't contain the name {name!r}")

        kind: Literal["signals", "streams"] = "signals" if what == "signal" else "streams"
        seconds = (
            request.expires_in_seconds if request.HasField("expires_in_seconds") else _DEFAULT_SECONDS[kind]
        )
        validation.check_seconds(seconds, "expires_in")
        return cls(app, request.run_id, kind, name, str(ceil(now + seconds)))

    def require_unexpired(self, now: float) -> None:
        if now >= int(self.expires):
            time = datetime.fromtimestamp(int(self.expires), UTC)
            raise Forbidden(f"this address expired at {time:%Y-%m-%d %H:%M:%S} UTC; ask for a new one")


def signed_path(reader: ViewReader, grant: Grant) -> str:
    run = reader.run(grant.run_id)
    query = urlencode({"app": grant.app, "expires": grant.expires, "signature": _signature(reader, grant)})
    return f"/api/runs/{run.id}/{grant.kind}/{quote(grant.name, safe='')}?{query}"


def verify(reader: ViewReader, given: tuple[Grant, str]) -> None:
    """Raise `Forbidden` unless the signature is that of the grant, and the grant has not expired."""
    grant, signature = given
    if not hmac.compare_digest(_signature(reader, grant).encode(), signature.encode()):
        raise Forbidden(
            "this address was altered or cut short, or another server made it; use it exactly as it was given"
        )
    grant.require_unexpired(reader.now)


def _signature(reader: ViewReader, grant: Grant) -> str:
    return hmac.digest(keys.signing_key(reader.connection), json.dumps(grant).encode(), "sha256")[:20].hex()

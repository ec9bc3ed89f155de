"""Verifies the signatures that providers put on webhook requests. Each scheme is an HMAC-SHA256 of the raw body."""

import hmac
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from perdure._shared.errors import InvalidRequest, Unauthorized
from perdure.v1 import web_service_pb2 as wire

# The most that a signed timestamp may differ from the server's clock. All three providers that sign one use this.
_TOLERANCE_SECONDS = 300

# A request's headers, by their names in any case.
Headers = Mapping[str, str]


def key_of(webhook: wire.Webhook) -> bytes:
    """Return the key of the HMAC. Spaces around the secret are left out, since a pasted secret often has some."""
    secret = webhook.secret.strip()
    if webhook.verify != wire.SIGNATURE_SCHEME_STANDARD:
        return secret.encode()
    text = secret.removeprefix("whsec_").rstrip("=")
    with suppress(ValueError):
        if key := b64decode(text + "=" * (-len(text) % 4), validate=True):
            return key
    raise InvalidRequest(
        "with verify='standard', the secret must be base64, with or without whsec_ before it"
    )


def verify(webhook: wire.Webhook, headers: Headers, body: bytes, now: float) -> None:
    """Raise `Unauthorized` unless the request has the provider's signature, and any timestamp in it is recent."""

    def digest(prefix: str = "") -> bytes:
        return hmac.digest(key_of(webhook), prefix.encode("latin-1") + body, "sha256")

    timestamp = None
    match webhook.verify:
        case wire.SIGNATURE_SCHEME_STANDARD:
            delivery_id, timestamp, given = (
                _standard_header(headers, part) for part in ("id", "timestamp", "signature")
            )
            _compare(given.split(), [f"v1,{b64encode(digest(f'{delivery_id}.{timestamp}.')).decode()}"])
        case wire.SIGNATURE_SCHEME_STRIPE:
            items = [each.strip() for each in _header(headers, "Stripe-Signature").split(",")]
            timestamp = next((each[2:] for each in items if each.startswith("t=")), "")
            _compare(items, [f"v1={digest(f'{timestamp}.').hex()}"])
        case wire.SIGNATURE_SCHEME_GITHUB:
            _compare([_header(headers, "X-Hub-Signature-256")], [f"sha256={digest().hex()}"])
        case wire.SIGNATURE_SCHEME_SLACK:
            given, timestamp = (
                _header(headers, "X-Slack-Signature"),
                _header(headers, "X-Slack-Request-Timestamp"),
            )
            _compare([given], [f"v0={digest(f'v0:{timestamp}:').hex()}"])
        case _:
            given, right = _header(headers, webhook.signature_header or "X-Signature"), digest()
            _compare(
                [given.removeprefix("sha256=")], [right.hex(), right.hex().upper(), b64encode(right).decode()]
            )
    if timestamp is not None:
        _require_recent(timestamp, now)


def delivery_id(webhook: wire.Webhook, headers: Headers, raw: bytes, body: Any) -> str:
    """Return the id that the provider repeats when it tries a delivery again, or else a digest of the body."""
    fields = body if isinstance(body, dict) else {}
    match webhook.verify:
        case wire.SIGNATURE_SCHEME_STANDARD:
            found: Any = _standard_header(headers, "id")
        case wire.SIGNATURE_SCHEME_STRIPE:
            found = fields.get("id")
        case wire.SIGNATURE_SCHEME_GITHUB:
            found = headers.get("X-GitHub-Delivery")
        case wire.SIGNATURE_SCHEME_SLACK:
            found = fields.get("event_id")
        case _:
            found = headers.get(webhook.id_header or "X-Delivery-Id")
    if found and isinstance(found, str):
        return found
    # A run's idempotency key derives from this and is not encrypted, so a plain digest would let a body be guessed.
    own_key = hmac.digest(b"delivery id", key_of(webhook), "sha256")
    return f"sha256:{hmac.digest(own_key, raw, 'sha256').hex()}"


def _header(headers: Headers, name: str) -> str:
    if not (value := headers.get(name)):
        raise Unauthorized(f"the request has no {name} header; check the webhook's verify against the sender")
    return value


def _standard_header(headers: Headers, part: str) -> str:
    """Svix, whose scheme the standard was made from, sends the same headers under its own name."""
    return headers.get(f"svix-{part}") or _header(headers, f"webhook-{part}")


def _compare(given: Iterable[str], right: list[str]) -> None:
    if not any(hmac.compare_digest(one.encode(), other.encode()) for one in given for other in right):
        raise Unauthorized(
            "the signature does not match the body; check the webhook's secret, and that no proxy changes the body"
        )


def _require_recent(timestamp: str, now: float) -> None:
    if not (timestamp.isascii() and timestamp.isdigit() and len(timestamp) < 16):
        raise Unauthorized("the request's timestamp is not a whole number of seconds")
    if abs(age := now - int(timestamp)) > _TOLERANCE_SECONDS:
        raise Unauthorized(
            f"the request's timestamp is {abs(age):.0f} s {'old' if age > 0 else 'ahead'}, and at most "
            f"{_TOLERANCE_SECONDS} s is allowed; it may be a replay, or a clock is wrong"
        )

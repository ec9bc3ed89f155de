"""API keys. A key is 256 random bits and cannot be guessed, so the server stores a fast hash of it, unsalted."""

import hashlib
import re
from dataclasses import dataclass

from perdure._shared import limits, validation
from perdure._shared.enums import Role
from perdure._shared.errors import InvalidRequest
from perdure.v1.key_service_pb2 import KeyView

# The application of every caller, on a server that has no keys.
DEFAULT_APP = "default"

_FORM = re.compile("pdk_[0-9a-f]{64}")
_ID_LENGTH = 16


@dataclass(frozen=True, slots=True)
class Key:
    """A stored API key. It has the key's digest, and never the key's text."""

    id: str
    digest: str
    app: str
    role: str
    name: str
    created_at: float
    revoked_at: float | None = None


def digest_of(text: str) -> str:
    """Return what is stored for a key, or for a session's cookie. It is hashed twice, as in the first release."""
    return _hash(_hash(text))


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def id_of(text: str) -> str:
    return digest_of(text)[:_ID_LENGTH]


def make(text: str, app: str, role: str, name: str, now: float) -> Key:
    """Validate a new key's text and attributes, and return the record to store."""
    validation.check_name(app, "app")
    validation.check_count(len(app), limits.APP_NAME_LENGTH, "the characters in app")
    validation.check_text(name, "name")
    if role not in Role.__members__:
        raise InvalidRequest("role must be viewer, worker, operator or admin")
    if not _FORM.fullmatch(text):
        raise InvalidRequest('key must be "pdk_" and 64 random hexadecimal digits, or be left out')
    return Key(id_of(text), digest_of(text), app, role, name, now)


def view(key: Key) -> KeyView:
    shown = KeyView(id=key.id, app=key.app, role=f"ROLE_{key.role}", name=key.name)
    shown.created_at.FromMicroseconds(round(key.created_at * 1e6))
    if key.revoked_at is not None:
        shown.revoked_at.FromMicroseconds(round(key.revoked_at * 1e6))
    return shown

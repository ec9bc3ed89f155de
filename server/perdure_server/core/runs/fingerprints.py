"""Tells whether two requests say the same thing, without keeping either."""

import hashlib
import json
from operator import itemgetter
from typing import Any

from google.protobuf.message import Message

# A request that needs a fingerprint can take this many times as long as its size would suggest.
FINGERPRINT_FACTOR = 6

# Numbers stay as they were spelled, and as bytes so that none equals a string.
_CANONICAL_JSON = json.JSONDecoder(
    parse_int=str.encode,
    parse_float=str.encode,
    object_pairs_hook=lambda pairs: tuple(sorted(pairs, key=itemgetter(0))),
)


def fingerprint(message: Message) -> str:
    """Equal for messages that differ only in the order of map entries, or the layout of their JSON.

    These are stored for as long as their runs, so they depend on no library's serialization.
    """
    return _hash(ascii(_canonical(message)).encode())


def digest(message: Message) -> str:
    """Equal for a message and a resent copy of it. Much cheaper than a fingerprint."""
    return _hash(message.SerializeToString(deterministic=True))


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _canonical(message: Message) -> list[tuple[int, Any]]:
    fields: list[tuple[int, Any]] = []
    for field, value in message.ListFields():
        # The first release sent no hints, and a request that it stored must still match.
        if field.name.endswith("_hints"):
            continue
        is_json = field.name.endswith("_json")
        if field.message_type is not None and field.message_type.GetOptions().map_entry:
            fields.append((field.number, [(key, _item(value[key], is_json)) for key in sorted(value)]))
        elif field.is_repeated:
            fields.append((field.number, [_item(item, is_json) for item in value]))
        else:
            fields.append((field.number, _item(value, is_json)))
    return fields


def _item(value: Any, is_json: bool) -> Any:
    if isinstance(value, Message):
        return _canonical(value)
    if not is_json:
        return value

    try:
        canonical = _CANONICAL_JSON.decode(value)
        return ascii(canonical)
    except (ValueError, RecursionError):
        # Validation refuses it, with a better message than could be given here.
        return [value]

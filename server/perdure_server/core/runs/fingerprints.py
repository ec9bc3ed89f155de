"""Hashes requests, so that a repeated request can be recognised without storing the original."""

import hashlib
import json
from operator import itemgetter
from typing import Any

from google.protobuf.message import Message

# Computing a fingerprint makes a request cost about this many times its size in bytes.
FINGERPRINT_FACTOR = 6

# Numbers keep their spelling. They are parsed as bytes, so that the number 1 differs from the string "1".
_CANONICAL_JSON = json.JSONDecoder(
    parse_int=str.encode,
    parse_float=str.encode,
    object_pairs_hook=lambda pairs: tuple(sorted(pairs, key=itemgetter(0))),
)


def fingerprint(message: Message) -> str:
    """Return a hash that ignores the order of map entries, and the key order and spacing of JSON fields.

    A fingerprint is stored for as long as its run, so it must not depend on how a library serializes messages.
    """
    return _hash(ascii(_canonical(message)).encode())


def digest(message: Message) -> str:
    """Return a hash that is equal for a message and a resent copy of it. It is much cheaper than a fingerprint."""
    return _hash(message.SerializeToString(deterministic=True))


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _canonical(message: Message) -> list[tuple[int, Any]]:
    fields: list[tuple[int, Any]] = []
    for field, value in message.ListFields():
        # Hints are left out, so that a repeated request still matches a fingerprint from the first release, which had
        # no hints.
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
        # Validation will refuse this malformed JSON later, with a better message than could be given here.
        return [value]

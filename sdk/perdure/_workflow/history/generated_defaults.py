"""Makes the defaults that a model makes up, such as a random id, the same on every replay.

A sender that is not this SDK, or that passes a dict, may leave out a field that has a `default_factory`. The
first reading of such a payload is then stored in its place.
"""

import json
from contextlib import suppress
from typing import Any

from perdure._payloads.codec import Codec, Packed
from perdure._shared.errors import InvalidRequest
from perdure._workflow.values import quick_json


def filled(codec: Codec, payload: Packed, value: Any) -> Packed | None:
    """The payload with what `value` has besides, or None if it has nothing besides. Raises `InvalidRequest`."""
    written = quick_json(value)
    if written == payload.json.encode():
        return None
    sent = json.loads(payload.json)
    if written is not None and not _has_more_keys(json.loads(written), sent):
        return None

    packed = codec.pack(value, "the value")
    whole = json.loads(packed.json)
    if not _has_more_keys(whole, sent):
        return None

    # What the sender gave and the model ignores is kept too, since a later model may want it.
    merged = Packed(json.dumps(_with_keys_of(sent, whole), ensure_ascii=False), packed.hints)
    with suppress(InvalidRequest):
        if quick_json(codec.decode(merged.json, "the value", merged.hints)) == written:
            packed = merged
    packed.check_size("the value")
    return packed


def _has_more_keys(data: Any, other: Any) -> bool:
    if isinstance(data, dict) and isinstance(other, dict):
        return any(key not in other or _has_more_keys(item, other[key]) for key, item in data.items())
    if isinstance(data, list) and isinstance(other, list):
        return any(map(_has_more_keys, data, other))
    return False


def _with_keys_of(other: Any, data: Any) -> Any:
    if isinstance(data, dict) and isinstance(other, dict):
        merged = {key: _with_keys_of(other.get(key), item) for key, item in data.items()}
        return merged | {key: item for key, item in other.items() if key not in data}
    if isinstance(data, list) and isinstance(other, list) and len(data) == len(other):
        return list(map(_with_keys_of, other, data))
    return data

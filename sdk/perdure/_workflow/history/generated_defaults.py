"""Makes generated defaults, such as a random id from a `default_factory`, the same on every replay.

A sender that passes a dict, or that is not this SDK, may leave out a field that has such a default. The
workflow then sends the payload back with the generated value added, and the server stores that in place of
the original.
"""

import json
from contextlib import suppress
from typing import Any

from perdure._payloads.codec import Codec, Packed, quick_json
from perdure._shared.errors import InvalidRequest


def filled(codec: Codec, payload: Packed, value: Any) -> Packed | None:
    """Return the payload with the defaults that `value` gained, or None if it gained none.

    Raise `InvalidRequest` if the result can't be stored.
    """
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

    # Keys that the sender gave and the model ignores are kept too, since a later version of the model may read them.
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

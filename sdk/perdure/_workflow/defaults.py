"""Makes the defaults that a model makes up, such as a random id, the same on every replay."""

from typing import Any

from perdure._codec import Codec, Packed


def filled(codec: Codec, payload: Packed, value: Any) -> Packed | None:
    return None

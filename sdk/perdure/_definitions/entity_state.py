"""Reads an entity's stored state through today's class, and encodes what a method has left, without losing any."""

from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING, Any

from perdure._payloads import renames
from perdure._payloads.codec import Codec, Packed
from perdure._shared.errors import InvalidRequest

if TYPE_CHECKING:
    from perdure._payloads.unknown_fields import UnknownFields


class EntityState:
    """An instance of an entity's class, which has the stored state, or the defaults if there is none.

    The constructor raises `InvalidRequest` if the state does not fit the class. That message is a predicate, to which
    the caller adds the subject.
    """

    def __init__(self, codec: Codec, stored: Packed, retired_fields: Collection[str]) -> None:
        self._codec = codec
        self._unknown: UnknownFields | None = None
        try:
            self.value: Any = codec.decode(stored.json or "{}", "state", stored.hints)
            records = [each for each in codec.unmatched(stored, self.value) if each.ignored]
            if records:
                self._unknown = codec.unknown_fields(stored, self.value)
        except InvalidRequest as error:
            raise InvalidRequest(
                f"cannot read its state: {error}; change the class so that the stored state fits it"
            ) from None

        # Nothing in the state can tell a renamed field from a removed one and a new one, so only the class may say so.
        for record in records:
            ignored = {
                key: item
                for key, item in record.ignored.items()
                if ".".join((*record.path, key)) not in retired_fields
            }
            if lost := renames.lost_keys(ignored, record.defaulted):
                retired = [".".join((*record.path, key)) for key in lost[:5]]
                otherwise = f"give @app.entity retired_fields={retired}"
                loss = renames.describe(record, lost, list(record.defaulted), otherwise)
                raise InvalidRequest(f"would lose part of its state: {loss}")

    def pack(self) -> Packed:
        """Encode the state as it is now. Raise `InvalidRequest` unless the next call could read all of it."""
        value, cls = self.value, self._codec.type
        packed = self._codec.pack(value, "state")
        packed.check_size("the entity's state")
        try:
            if self._unknown is not None:
                packed = Packed(*self._unknown.add_to(value, *packed))
                packed.check_size("the entity's state")
            read_back = self._codec.decode(packed.json, "state", packed.hints)
        except InvalidRequest as error:
            raise InvalidRequest(f"the method left a state that does not fit its class: {error}") from None

        for name in getattr(value, "__dict__", {}).keys() - getattr(read_back, "__dict__", {}).keys():
            if not isinstance(getattr(cls, name, None), cached_property):
                raise InvalidRequest(
                    f"the method set self.{name}, which would be lost, since it is not a field of "
                    f"{cls.__name__}; a field needs an annotation"
                )
        return packed

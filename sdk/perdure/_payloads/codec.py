"""The one place where values become JSON and back."""

from collections.abc import Iterable
from functools import cache, cached_property, lru_cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from perdure._payloads.errors import QUOTED_VALUE
from perdure._payloads.examples import example_json
from perdure._shared import limits, truncation, validation

if TYPE_CHECKING:
    from perdure._payloads.decode.unmatched import Unmatched
    from perdure._payloads.hint_tracking import HintTracker
    from perdure._payloads.unknown_fields import UnknownFields


@cache
def _packing() -> Any:
    """Import the implementation on first use, since pydantic would add a third to the time of `import perdure`."""
    return import_module("perdure._payloads.packing")


class Packed(NamedTuple):
    """A payload as it is sent and stored: plain JSON, and hints about what the JSON can't say."""

    json: str
    hints: str = ""

    def check_size(self, field: str) -> None:
        size = truncation.size_of(self.json)
        validation.check_size(size, limits.PAYLOAD_BYTES, field)
        if self.hints:
            validation.check_size(
                size + len(self.hints), limits.HINTED_PAYLOAD_BYTES, f"{field}, with its hints,"
            )


class Codec:
    """Converts payloads by a type annotation. With `Any`, it writes what it is given and reads plain JSON values.

    An annotation that can't be used raises `TypeError`. A value that can't be converted raises `InvalidRequest`,
    whose message gives the path of the part at fault, starting with `field`.
    """

    def __init__(self, annotation: Any = Any) -> None:
        self.type = annotation
        self._annotation = None if annotation is Any else _packing().Annotation(annotation)

    def encode(self, value: Any, field: str) -> str:
        """Write a value that is sent without hints, such as progress."""
        text: str = _packing().pack(value, self._annotation, field, with_hints=False)[0]
        return text

    def pack(self, value: Any, field: str) -> Packed:
        """Write a value that must fit the annotation, such as an output."""
        return Packed(*_packing().pack(value, self._annotation, field))

    def pack_input(self, value: Any, field: str) -> Packed:
        """Write a value that the reader may still have to convert, such as a dict for a model."""
        return Packed(*_packing().pack(value, self._annotation, field, is_input=True))

    def decode(self, text: str, field: str, hints: str = "", *, rules: int = limits.WORKFLOW_RULES) -> Any:
        """Read a payload.

        `rules` is the version of the workflow rules. Under version 1, a payload with no hints is returned
        just as pydantic reads it, so that histories from the first release replay unchanged.
        """
        return _packing().read(text, self._annotation, field, None if rules == 1 and not hints else hints)

    def convert(self, entry: Packed, field: str) -> Any:
        """Read a context value by an annotation other than `Any`. Return None if the value does not fit."""
        return _packing().convert(*entry, self._annotation, field)

    def unmatched(self, payload: Packed, value: Any) -> "Iterable[Unmatched]":
        """Return the records in the payload whose keys do not match their class's fields.

        `value` is the decoded payload.
        """
        if self._annotation is None or not self._annotation.root.has_records:
            return ()

        from perdure._payloads.decode import unmatched

        return unmatched.find(value, *payload, self._annotation)

    def unknown_fields(self, payload: Packed, value: Any) -> "UnknownFields":
        """Return the payload's fields that `value`, the decoded payload, does not have."""
        from perdure._payloads.unknown_fields import UnknownFields

        assert self._annotation is not None
        return UnknownFields(value, *payload, self._annotation, self._reread)

    def _reread(self, text: str, hints: str) -> str:
        return self.pack(self.decode(text, "state", hints), "state").json

    @cached_property
    def has_default_factories(self) -> bool:
        """Whether decoding may call a `default_factory` that could give another value each time."""
        return self._annotation is not None and self._annotation.has_default_factories

    def json_schema(self) -> dict[str, Any]:
        schema: dict[str, Any] = {} if self._annotation is None else self._annotation.adapter.json_schema()
        return schema

    @cached_property
    def example(self) -> str:
        """JSON with the annotation's shape, or "" if any value will do or the type has no JSON schema."""
        try:
            return example_json(self.json_schema())
        except Exception:  # A user's type can raise anything here, and the example is only a hint.
            return ""


PLAIN = Codec()


def codec_for(annotation: Any) -> Codec:
    """Return a cached codec. `int | float` equals `float | int` but may read differently, so the text is a key too."""
    return _cached_codec(annotation, "" if isinstance(annotation, type) else repr(annotation))


@lru_cache(maxsize=256)
def _cached_codec(annotation: Any, _text: str) -> Codec:
    return Codec(annotation)


def pack_entry(value: Any, field: str, tracker: "HintTracker | None" = None) -> Packed:
    """Write a context value. Any part that was read earlier, and that `tracker` noted, keeps its stored hints."""
    return Packed(*_packing().pack_entry(value, field, tracker))


def new_hint_tracker() -> "HintTracker":
    tracker: HintTracker = _packing().HintTracker()
    return tracker


def quick_json(value: Any) -> bytes | None:
    """Return the value's JSON without any of the codec's checks, or None if the value has no JSON form."""
    from pydantic_core import to_json

    try:
        return to_json(value)
    except ValueError:
        return None


def without_shortened_values(text: str) -> str:
    """Remove the shortened values that pydantic quotes in its errors, since a shortened secret can't be masked."""
    return QUOTED_VALUE.sub(lambda found: "input_type=" if "..." in found[0] else found[0], text)


def revealed(secret: Any) -> Any:
    """Return the value inside a pydantic `SecretStr` or the like. Return any other value as it is."""
    return _packing().revealed(secret)

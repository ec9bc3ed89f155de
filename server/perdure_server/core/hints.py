"""The hints that an SDK sends beside a payload. They are stored and handed back with it, and never read."""

from collections.abc import Mapping

from perdure._shared import limits, truncation, validation
from perdure._shared.errors import InvalidRequest


class _HintedJson(str):
    """JSON text that carries its hints, so that they go wherever the text is kept or copied."""

    hints: str


def attach(text: str, hints: str | None) -> str:
    if not text or not hints:
        return text
    hinted = _HintedJson(text)
    hinted.hints = hints
    return hinted


def of(text: str | None) -> str:
    return text.hints if isinstance(text, _HintedJson) else ""


def by_key(*entries: Mapping[str, str | None]) -> dict[str, str]:
    """The hints of those entries of a context that have any."""
    return {
        key: text.hints for each in entries for key, text in each.items() if isinstance(text, _HintedJson)
    }


def size_with(text: str) -> int:
    """The bytes of a payload and its hints together."""
    return truncation.size_of(text) + len(of(text))


def check(text: str, field: str) -> int:
    """Check a payload and its hints, and return their size in bytes."""
    size = validation.check_json(text, field)
    if hints := of(text):
        check_characters(hints, field)
        size += len(hints)
        validation.check_size(size, limits.HINTED_PAYLOAD_BYTES, f"{field}, with its hints,")
    return size


def check_characters(hints: str, field: str) -> None:
    if not (hints.isascii() and hints.isprintable()):
        raise InvalidRequest(f"the hints of {field} must be printable ASCII")

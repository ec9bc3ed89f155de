"""Type hints that an SDK sends beside a JSON payload, so that it can restore values that JSON cannot express.

The server stores the hints and returns them with the payload, but never interprets them.
"""

from collections.abc import Mapping

from perdure._shared import limits, truncation, validation
from perdure._shared.errors import InvalidRequest


class _HintedJson(str):
    """JSON text with its hints attached, so that code which passes the text along also passes the hints."""

    hints: str


def attach(text: str, hints: str | None) -> str:
    """Return the text with the hints attached. The result can be used as an ordinary string."""
    if not text or not hints:
        return text
    hinted = _HintedJson(text)
    hinted.hints = hints
    return hinted


def of(text: str | None) -> str:
    """Return the hints that are attached to the text, or an empty string."""
    return text.hints if isinstance(text, _HintedJson) else ""


def by_key(*entries: Mapping[str, str | None]) -> dict[str, str]:
    """Return the hints of a context's entries, by key. Entries without hints are left out."""
    return {
        key: text.hints for each in entries for key, text in each.items() if isinstance(text, _HintedJson)
    }


def size_with(text: str) -> int:
    """Return the size in bytes of a payload together with its hints."""
    return truncation.size_of(text) + (len(text.hints) if isinstance(text, _HintedJson) else 0)


def check(text: str, field: str) -> int:
    """Check a payload and its hints, and return their size in bytes."""
    size = validation.check_json(text, field)
    if isinstance(text, _HintedJson):
        check_characters(text.hints, field)
        size += len(text.hints)
        validation.check_size(size, limits.HINTED_PAYLOAD_BYTES, f"{field}, with its hints,")
    return size


def check_characters(hints: str, field: str) -> None:
    if not (hints.isascii() and hints.isprintable()):
        raise InvalidRequest(f"the hints of {field} must be printable ASCII")

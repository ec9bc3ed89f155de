"""Measures text in bytes, and shortens text to fit a limit."""

from perdure._shared import limits

CUT_MARKER = " [cut]"


def size_of(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def cut(text: str, limit: int) -> str:
    """Return `text` as valid Unicode of at most `limit` bytes. If it was shortened, it ends with a marker."""
    data = text[: limit + 1].encode(errors="backslashreplace")
    if len(data) <= limit:
        return data.decode()
    return data[: limit - len(CUT_MARKER)].decode(errors="ignore") + CUT_MARKER


def cut_name(name: str, length: int = limits.NAME_LENGTH) -> str:
    """Shorten a name to `length` characters. The marker lets views recognise a secret that the cut has split."""
    return name if len(name) <= length else name[: length - len(CUT_MARKER)] + CUT_MARKER


def quoted(name: str) -> str:
    """Format a user's name for a message: quoted, escaped, and shortened if it is over the limit for names."""
    return repr(name if len(name) <= limits.NAME_LENGTH else name[:40] + "...")

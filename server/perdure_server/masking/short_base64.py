"""Finds a short secret inside base64.

Only a few base64 characters depend on a short secret alone, and ordinary text could contain those characters by
chance. So a match counts only if, together with the character on either side, it decodes to the whole secret.
"""

import re
from base64 import b64decode
from typing import NamedTuple

_DIGITS = re.compile("[A-Za-z0-9+/_-]*")


class ShortForm(NamedTuple):
    """A short secret, at one of the three alignments that it can have in base64."""

    secret: bytes
    # Base64 encodes three bytes at a time. This many bytes of the first such group come before the secret.
    offset: int

    def span(self, text: str, start: int, end: int) -> tuple[int, int] | None:
        """Widen a match to all the characters that encode the secret. Return None if they decode to other bytes."""
        start -= self.offset > 0
        end += (self.offset + len(self.secret)) % 3 > 0
        if start < 0 or end > len(text) or not _DIGITS.fullmatch(text, start, end):
            return None

        digits = "A" * self.offset + text[start:end]
        decoded = b64decode(digits + "A" * (-len(digits) % 4), altchars=b"-_")
        return (start, end) if decoded.startswith(self.secret, self.offset) else None

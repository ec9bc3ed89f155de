"""Finds a short secret inside base64.

The characters that depend on such a secret alone are so few that ordinary text could hold them. So a match
counts only if it decodes to the whole secret, together with the character on either side.
"""

import re
from base64 import b64decode
from typing import NamedTuple

_DIGITS = re.compile("[A-Za-z0-9+/_-]*")


class ShortForm(NamedTuple):
    secret: bytes
    # How many bytes come before the secret in its group of three.
    offset: int

    def span(self, text: str, start: int, end: int) -> tuple[int, int] | None:
        """Widen a match to the characters that hold the secret's other bits, or return None if they do not."""
        start -= self.offset > 0
        end += (self.offset + len(self.secret)) % 3 > 0
        if start < 0 or end > len(text) or not _DIGITS.fullmatch(text, start, end):
            return None

        digits = "A" * self.offset + text[start:end]
        decoded = b64decode(digits + "A" * (-len(digits) % 4), altchars=b"-_")
        return (start, end) if decoded.startswith(self.secret, self.offset) else None

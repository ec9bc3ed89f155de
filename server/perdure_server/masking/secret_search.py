"""Finds any of many secrets in a text, at a cost that does not grow with the number of secrets.

It also finds the part of a secret that is left when a text was truncated in the middle of that secret.
"""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property

from perdure._shared.truncation import CUT_MARKER

# A secret with fewer characters is not masked.
SHORTEST_SECRET = 4

# The beginning of a secret, followed by an ellipsis, is masked only if it is at least this long. Other libraries
# mark a truncation that way, but ordinary text has ellipses too. Before Perdure's own truncation marker,
# `SHORTEST_SECRET` characters are enough.
_SHORTEST_BEFORE_ELLIPSIS = 8
_ELLIPSIS = re.compile(r"\.\.\.|…")
_ANY_MARKER = re.compile(rf"{re.escape(CUT_MARKER)}|{_ELLIPSIS.pattern}")
# A truncation can split an escape sequence, whose remains then stand between the match and the marker.
_UP_TO_CUT_MARKER = re.compile(rf".{{0,16}}?(?={re.escape(CUT_MARKER)})", re.DOTALL)
_UP_TO_ELLIPSIS = re.compile(rf"(?:[%&\\]\S{{0,8}}?)?(?={_ELLIPSIS.pattern})")
_FIRST_WINDOW = 64


class SecretSearch:
    def __init__(self, secrets: Collection[str]) -> None:
        """`secrets` must not be empty, and each secret must have at least `SHORTEST_SECRET` characters."""
        self._secrets = secrets
        self._sorted = sorted(secrets)
        self.longest = max(map(len, secrets))

        lengths = defaultdict(set)
        for secret in secrets:
            lengths[secret[:SHORTEST_SECRET]].add(len(secret))
        self._lengths = {prefix: sorted(found, reverse=True) for prefix, found in lengths.items()}

        columns = ("".join(sorted({prefix[at] for prefix in lengths})) for at in range(SHORTEST_SECRET))
        self._prefix_pattern = re.compile("".join(f"[{re.escape(column)}]" for column in columns))

    def spans(self, text: str) -> Iterator[tuple[int, int, str]]:
        """Yield the start, the end and the secret of each whole or truncated match. Matches may overlap."""
        has_marker = _ANY_MARKER.search(text) is not None
        yield from self._match_from_start(text, has_marker)

        # Text that was shortened in its middle can have a secret's end after the ellipsis. Search for that end in
        # the reversed text, where it is the beginning of the reversed secret.
        if has_marker and _ELLIPSIS.search(text):
            for start, end, secret in self._reversed._match_from_start(text[::-1], has_marker):
                if text[len(text) - end : len(text) - start] not in self._secrets:
                    yield len(text) - end, len(text) - start, secret[::-1]

    def unfinished_from(self, text: str) -> int | None:
        """Return the earliest position from which the rest of the text is a secret's beginning, and not all of it."""
        for start in range(max(len(text) - self.longest + 1, 0), len(text)):
            prefix = text[start : start + SHORTEST_SECRET]
            if len(prefix) < SHORTEST_SECRET or prefix in self._lengths:
                rest = text[start:]
                at = bisect_right(self._sorted, rest)
                if at < len(self._sorted) and self._sorted[at].startswith(rest):
                    return start
        return None

    @cached_property
    def _reversed(self) -> "SecretSearch":
        return SecretSearch({secret[::-1] for secret in self._secrets})

    def _match_from_start(self, text: str, has_marker: bool) -> Iterator[tuple[int, int, str]]:
        found = self._prefix_pattern.search(text)
        while found:
            start = found.start()
            if lengths := self._lengths.get(found[0]):
                window = self._window(text, start, lengths[0])
                for length in lengths:
                    if length <= len(window) and window[:length] in self._secrets:
                        yield start, start + length, window[:length]
                if has_marker:
                    yield from self._match_truncated(text, start, window)
            found = self._prefix_pattern.search(text, start + 1)

    def _window(self, text: str, start: int, longest: int) -> str:
        """Return enough of the text from `start` to contain any secret that begins there.

        The window grows only while it matches a secret, so a long secret costs nothing where it does not occur.
        """
        size = _FIRST_WINDOW
        while size < longest and start + size < len(text):
            window = text[start : start + size]
            if not any(secret.startswith(window) for secret in self._sorted_neighbours(window)):
                return window
            size *= 4
        return text[start : start + min(size, longest)]

    def _match_truncated(self, text: str, start: int, window: str) -> Iterator[tuple[int, int, str]]:
        """Yield a match if the text at `start` is a secret's beginning followed by a truncation marker."""
        length, secret = max(
            (_common_prefix_length(window, each), each) for each in self._sorted_neighbours(window)
        )
        if length == len(secret):
            return

        # Try a few earlier ends too, since the marker's first characters may happen to equal the secret's next
        # ones.
        for end in range(start + length, start + max(length - 3, SHORTEST_SECRET - 1), -1):
            rest = _UP_TO_CUT_MARKER.match(text, end)
            if rest is None and end - start >= _SHORTEST_BEFORE_ELLIPSIS:
                rest = _UP_TO_ELLIPSIS.match(text, end)
            if rest is not None:
                yield start, rest.end(), secret
                return

    def _sorted_neighbours(self, text: str) -> list[str]:
        """Return the secrets just before and after `text` in sorted order.

        No other secret shares a longer prefix with `text` than the better of these two.
        """
        at = bisect_left(self._sorted, text)
        return self._sorted[max(at - 1, 0) : at + 1]


def _common_prefix_length(one: str, other: str) -> int:
    """Return the length of the common prefix of two texts, found by binary search."""
    return bisect_left(range(1, len(one) + 1), True, key=lambda length: not other.startswith(one[:length]))

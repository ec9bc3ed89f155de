"""Undoes the escaping that libraries apply when they print a value, and tracks where each character came from.

Libraries differ in which characters they escape, so a secret has too many spellings to list. The masker
searches the decoded text instead, and maps each match back to the original text.
"""

import html
import json
import re
from array import array
from base64 import b64decode
from bisect import bisect_right
from collections.abc import Callable, Iterator

# The most layers of escaping to undo. A value may have several, as when a URL is put in JSON and the JSON is
# printed by `repr`.
_MOST_ROUNDS = 3


def _character_in_bytes(prefix: str) -> str:
    """Return a pattern for one escaped UTF-8 character, or else one escaped byte.

    Each byte is written as `prefix` and two hex digits, as in `%C3%A9`.
    """
    more = f"{prefix}[89ab][0-9a-f]"
    return f"{prefix}(?i:[cd][0-9a-f]{more}|e[0-9a-f](?:{more}){{2}}|f[0-4](?:{more}){{3}}|[0-9a-f]{{2}})"


_ESCAPE = re.compile(
    "|".join(
        [
            _character_in_bytes("%"),
            _character_in_bytes(r"\\x"),
            r"\\u(?i:d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|[0-9a-f]{4})",
            r"\\U00(?i:0[0-9a-f]|10)(?i:[0-9a-f]{4})",
            r"""\\[\\"'/abfnrtv]""",
            r"&(?i:#[0-9]{1,7}|#x[0-9a-f]{1,6}|[a-z]{2,8});",
            # The base64 of an HTTP Basic header. The lookahead delays the match until any escapes in it are
            # undone.
            r"Basic [A-Za-z0-9+/]{6,}+(?!%|&#|\\[/u])=*",
        ]
    )
)
_CONTROL_CHARACTERS = dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True))
# Any run of whitespace other than a single space. It includes "+", which stands for a space in a form, and "|",
# which is the margin of a printed exception group.
_WHITESPACE = re.compile(r"(?! [^\s+|])[\s+][\s+|]*")


class DecodedText:
    """A text after some rounds of decoding, which can map its positions back to the original text."""

    def __init__(self, text: str, source: "DecodedText | None" = None) -> None:
        self.text = text
        self._source = source
        # Four numbers for each replacement: its start and end in this text, then its start and end in the
        # source. A payload can have half a million replacements, which would take ten times the memory as
        # tuples.
        self._replacements = array("i")

    def replaced(self, pattern: re.Pattern[str], replacement: Callable[[str], str]) -> "DecodedText":
        """Return the text with every match of `pattern` replaced, or `self` if that changes nothing."""
        if not pattern.search(self.text):
            return self
        result, shift = DecodedText("", self), 0

        def replace(found: re.Match[str]) -> str:
            nonlocal shift
            new, start = replacement(found[0]), found.start() + shift
            if new != found[0]:
                result._replacements.extend((start, start + len(new), *found.span()))
                shift += len(new) - len(found[0])
            return new

        result.text = pattern.sub(replace, self.text)
        return result if result._replacements else self

    def original_span(self, start: int, end: int) -> tuple[int, int]:
        """Return the span of the original text that these characters were decoded from."""
        if self._source is None:
            return start, end
        return self._source.original_span(self._source_span(start)[0], self._source_span(end - 1)[1])

    def _source_span(self, position: int) -> tuple[int, int]:
        numbers = self._replacements
        after = 4 * bisect_right(range(0, len(numbers), 4), position, key=numbers.__getitem__)
        _, end, source_start, source_end = numbers[after - 4 : after] if after else (0, 0, 0, 0)
        if position < end:
            return source_start, source_end
        return source_end + position - end, source_end + position - end + 1


def decodings(text: str, *, collapse_whitespace: bool) -> Iterator[DecodedText]:
    """Yield the text as it is, and again after each round of unescaping.

    With `collapse_whitespace`, each text is also yielded with its line breaks, indents and margins reduced to
    one space.
    """
    decoded = DecodedText(text)
    for depth in range(_MOST_ROUNDS + 1):
        yield decoded
        if (
            collapse_whitespace
            and (collapsed := decoded.replaced(_WHITESPACE, lambda _match: " ")) is not decoded
        ):
            yield collapsed
        if depth == _MOST_ROUNDS or (unescaped := decoded.replaced(_ESCAPE, _unescaped)) is decoded:
            return
        decoded = unescaped


def _unescaped(escape: str) -> str:
    if escape.startswith("&"):
        return html.unescape(escape) or escape
    if escape.startswith("Basic "):
        digits = escape.removeprefix("Basic ").rstrip("=")
        return _text(b64decode((digits[:-1] if len(digits) % 4 == 1 else digits) + "=="))
    if escape.startswith(("%", "\\x")):
        return _text(bytes.fromhex(re.sub(r"%|\\[xX]", "", escape)))
    if escape.startswith("\\u"):
        return str(json.loads(f'"{escape.lower()}"'))
    if escape.startswith("\\U"):
        return chr(int(escape[2:], 16))
    return _CONTROL_CHARACTERS.get(escape[1], escape[1])


def _text(data: bytes) -> str:
    try:
        return data.decode(errors="surrogatepass")
    except UnicodeDecodeError:
        return data.decode("latin-1")

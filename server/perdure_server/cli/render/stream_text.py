"""Prints a stream for people: strings as running text, and other values as JSON on a line of their own.

What has been printed can't be taken back from a pipe or from a terminal's scrollback. So a reset is announced in the
output itself, between the withdrawn text and the text that replaces it.
"""

import json
import re
import sys
from collections import deque
from typing import NamedTuple

from perdure import Chunk
from perdure_server.cli.render.output import escaped, jsonable
from perdure_server.wording import UNPRINTABLE_IN_A_LINE, counted, shortened, spelled_out

_CHUNKS_REMEMBERED = 100_000
_QUOTED_LENGTH = 40


class _Printed(NamedTuple):
    offset: int
    stage: str
    length: int
    beginning: str


class StreamPrinter:
    def __init__(self, after: int) -> None:
        self._printed: deque[_Printed] = deque()
        # `_printed` lacks the chunks up to this offset, which an earlier command has printed or which were forgotten.
        self._unknown_up_to = after
        self._is_in_line = False
        # A carriage return at the end of a chunk is held back, since the next chunk may begin with its line feed.
        self._held = ""

    def add(self, chunk: Chunk) -> None:
        if chunk.is_reset:
            self._write_line(f"[perdure: {escaped(self._withdraw(chunk))}]")
            return

        if isinstance(chunk.value, str):
            self._write_text(text := chunk.value)
        else:
            self._write_line(text := _json_line(chunk.value))
        self._printed.append(_Printed(chunk.offset, chunk.stage, len(text), text[: _QUOTED_LENGTH + 1]))
        if len(self._printed) > _CHUNKS_REMEMBERED:
            self._unknown_up_to = self._printed.popleft().offset

    def end_line(self) -> None:
        self._held = ""
        if self._is_in_line:
            self._write("\n")

    def _withdraw(self, reset: Chunk) -> str:
        """Forget the chunks that the reset withdraws, and return a sentence that says which they are."""
        if not reset.stage:
            self._printed.clear()
            self._unknown_up_to = 0
            return (
                "the database has gone back, or --after is past the end, "
                "so everything above is withdrawn, and the stream begins again"
            )

        recent = []
        while self._printed and self._printed[-1].offset >= reset.value:
            recent.append(self._printed.pop())
        self._printed += [each for each in reversed(recent) if each.stage != reset.stage]
        void = [each for each in reversed(recent) if each.stage == reset.stage]

        what = f"its output from offset {reset.value} on"
        if void and reset.value > self._unknown_up_to:
            beginning = shortened("".join(each.beginning for each in void), _QUOTED_LENGTH)
            what = (
                f"its last {counted(sum(each.length for each in void), 'character')}, from {beginning!r} on"
            )
        return f"stage {reset.stage!r} runs again, which withdraws {what}"

    def _write_text(self, text: str) -> None:
        text = (self._held + text).replace("\r\n", "\n")
        self._held = "\r" if text.endswith("\r") else ""
        self._write(UNPRINTABLE_IN_A_LINE.sub(_unless_layout, text.removesuffix("\r")))

    def _write_line(self, line: str) -> None:
        self.end_line()
        self._write(line + "\n")

    def _write(self, text: str) -> None:
        if text:
            self._is_in_line = not text.endswith("\n")
            sys.stdout.write(text)
            sys.stdout.flush()


def _unless_layout(character: re.Match[str]) -> str:
    return character[0] if character[0] in "\n\t" else spelled_out(character)


def _json_line(value: object) -> str:
    """Return JSON in which letters of any script are readable, and control characters are JSON's own escapes."""
    text = json.dumps(value, default=jsonable, ensure_ascii=False)
    return UNPRINTABLE_IN_A_LINE.sub(lambda character: json.dumps(character[0])[1:-1], text)

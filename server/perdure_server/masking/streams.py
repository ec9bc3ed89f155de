"""Masks secrets in the chunks of a stream, also where a secret is spread over several chunks.

A reader joins texts: those of a whole stream or of one stage, and either plain strings or the strings under one key of
the chunks' objects. Each such sequence is searched as one text, together with enough of the chunks around the page. A
secret is replaced in the chunk where it begins, and its other parts are removed.

If the stream so far ends in what could be the beginning of a secret, the chunks from there on are held back. Any text
can end in the first letter of a secret, so they are held only briefly. A beginning that is long enough to give
something away is then masked.
"""

import json
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, islice
from typing import NamedTuple

from perdure._shared.enums import RunStatus
from perdure._shared.validation import JSON_STRING
from perdure_server.core.changes import Chunk
from perdure_server.masking.masker import REDACTED, Masker, as_json, replaced
from perdure_server.masking.secret_search import SHORTEST_SECRET

HOLD_SECONDS = 2
_SPARE_NEIGHBOURS = 64
_TOKEN = re.compile(rf"({JSON_STRING})(\s*:)?|[{{}}]")

# Given an offset, whether to go backwards, and a stage or None, yields the stream's chunks beyond that offset.
Neighbours = Callable[[int, bool, str | None], Iterable[Chunk]]


class _Piece(NamedTuple):
    """One string in a chunk's JSON."""

    chunk: Chunk
    span: tuple[int, int]
    # The key that the string is under in the innermost object, or "" if it is in no object.
    key: str
    text: str


class PageMasker:
    """Masks one page of the chunks of a run that has this status."""

    def __init__(
        self, masker: Masker, page: Sequence[Chunk], neighbours: Neighbours, status: RunStatus, now: float
    ) -> None:
        self._masker, self._page, self._neighbours = masker, page, neighbours
        self._status, self._now = status, now
        self._replacements: dict[_Piece, list[tuple[int, int, str]]] = defaultdict(list)
        # The offsets of the chunks in which an unfinished secret may begin.
        self._unfinished: list[int] = []

    def masked(self) -> list[Chunk]:
        """Return the masked chunks, without those that are held back."""
        stages = self._search(self._page, None)
        if len(stages) > 1:
            by_stage = defaultdict(list)
            for chunk in self._page:
                by_stage[chunk.stage].append(chunk)
            for stage, chunks in by_stage.items():
                self._search(chunks, stage)

        changes = defaultdict(list)
        for piece, found in self._replacements.items():
            changes[piece.chunk.offset].append((*piece.span, as_json(replaced(piece.text, sorted(found)))))
        held_from = min(self._unfinished, default=self._page[-1].offset + 1)
        return [
            chunk._replace(json=self._masker.json(replaced(chunk.json, sorted(changes[chunk.offset]))))
            for chunk in self._page
            if chunk.offset < held_from
        ]

    def _search(self, chunks: Sequence[Chunk], stage: str | None) -> set[str]:
        """Search these chunks and their neighbours as one sequence. Return the names of the stages in it."""
        own = [piece for chunk in chunks for piece in _pieces(chunk)]
        keys = {piece.key for piece in own}
        before = self._within_reach(self._neighbours(chunks[0].offset, True, stage), keys)
        after = self._within_reach(self._neighbours(chunks[-1].offset, False, stage), keys)

        by_key = defaultdict(list)
        for chunk in (*reversed(before), *chunks, *after):
            for piece in _pieces(chunk):
                by_key[piece.key].append(piece)
        for key in keys:
            self._search_joined(by_key[key])
        return {chunk.stage for chunk in (*before, *chunks, *after)}

    def _within_reach(self, neighbours: Iterable[Chunk], keys: set[str]) -> list[Chunk]:
        """Take chunks until they have as much text under each key as a secret can span."""
        reach, taken = self._masker.reach, []
        missing = dict.fromkeys(keys, reach)
        for chunk in islice(neighbours, 2 * reach + _SPARE_NEIGHBOURS) if keys else ():
            taken.append(chunk)
            for piece in _pieces(chunk):
                if (left := missing.pop(piece.key, 0) - len(piece.text)) > 0:
                    missing[piece.key] = left
            if not missing:
                break
        return taken

    def _search_joined(self, pieces: list[_Piece]) -> None:
        text = "".join([piece.text for piece in pieces])
        ends = list(accumulate([len(piece.text) for piece in pieces]))
        spans = list(self._masker.spans(text))

        start = self._masker.unfinished_from(text)
        may_go_on = not self._status.is_terminal and self._now < pieces[-1].chunk.time + HOLD_SECONDS
        if start < len(text) and may_go_on:
            self._unfinished.append(pieces[bisect_right(ends, start)].chunk.offset)
        elif len(text) - start >= SHORTEST_SECRET:
            spans.append((start, len(text)))

        masked_to = 0
        for start, end in sorted(spans):
            new = REDACTED if start >= masked_to else ""
            start = max(start, masked_to)
            index = bisect_right(ends, start)
            while start < end:
                piece, first = pieces[index], ends[index] - len(pieces[index].text)
                if piece.text:
                    self._replacements[piece].append((start - first, min(end, ends[index]) - first, new))
                new, start, index = "", ends[index], index + 1
            masked_to = max(masked_to, end)


def _pieces(chunk: Chunk) -> Iterator[_Piece]:
    keys = [""]
    for found in _TOKEN.finditer(chunk.json):
        token = found[1] or found[0]
        if token == "{":
            keys.append("")
        elif token == "}":
            keys.pop()
        elif found[2]:
            keys[-1] = token
        else:
            yield _Piece(chunk, found.span(), keys[-1], json.loads(token) if "\\" in token else token[1:-1])

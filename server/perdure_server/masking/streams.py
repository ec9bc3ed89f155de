"""Masks secrets in the chunks of a stream, also where a secret is spread over several chunks.

A reader joins texts: those of a whole stream or of one stage, and either plain strings or the strings under one key of
the chunks' objects. Each such sequence is searched as one text, together with enough of the chunks around the page. A
secret is replaced in the chunk where it begins, and its other parts are removed.

A sequence may end in what could be the beginning of a secret, either now or once a retry has withdrawn the chunks that
follow. The chunks from that beginning on are then held back, for as long as the rest of the secret may come. Where the
rest will not come, or came and was withdrawn, a beginning that is long enough to give something away is masked.
"""

import json
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from itertools import accumulate, islice, pairwise
from typing import NamedTuple, Protocol

from perdure._shared.enums import RunStatus
from perdure._shared.validation import JSON_STRING
from perdure_server.core.changes import Chunk
from perdure_server.masking.masker import REDACTED, Masker, as_json, replaced
from perdure_server.masking.secret_search import SHORTEST_SECRET

HOLD_SECONDS = 2
_SPARE_NEIGHBOURS = 64
_TOKEN = re.compile(rf"({JSON_STRING})(\s*:)?|[{{}}]")


class Hold(IntEnum):
    """Whether chunks are held back, and what could release them. A cursor has this as `is_held`."""

    NONE = 0
    # The time or a stage's state may release them, and neither wakes a waiting reader.
    UNTIL_ANY_CHANGE = 1
    UNTIL_CHUNK_OR_END = 2


class Stream(Protocol):
    """What masking must know about the stream that a page is from."""

    def chunks(self, start: int, backwards: bool = False, stage: str | None = None) -> Iterable[Chunk]:
        """Yield the chunks beyond an offset that have not been withdrawn. With `stage`, yield only that stage's."""

    def has_withdrawal(self, after: int, up_to: int) -> bool:
        """Return whether a withdrawn stretch begins between these offsets."""

    def open_handlers(self, stages: Collection[str]) -> Mapping[str, int]:
        """Return those of the stages that are handlers and have not ended, each with its `first_unsaved_chunk`."""


class MaskedPage(NamedTuple):
    # The masked chunks, without those that are held back.
    chunks: list[Chunk]
    hold: Hold = Hold.NONE


class _Piece(NamedTuple):
    """One string in a chunk's JSON."""

    chunk: Chunk
    span: tuple[int, int]
    # The key that the string is under in the innermost object, or "" if it is in no object.
    key: str
    text: str


_Place = tuple[_Piece, int]


class PageMasker:
    """Masks one page of the chunks of a run that has this status."""

    def __init__(
        self, masker: Masker, page: Sequence[Chunk], stream: Stream, status: RunStatus, now: float
    ) -> None:
        self._masker, self._page, self._stream = masker, page, stream
        self._status, self._now = status, now
        self._replacements: dict[_Piece, list[tuple[int, int, str]]] = defaultdict(list)
        # Where unfinished secrets may begin, and where whole ones do. A place is a piece and a position in its text.
        self._unfinished: list[tuple[_Place, Hold]] = []
        self._finished: set[_Place] = set()
        self._open_handlers: Mapping[str, int] = {}
        # The offset of the last chunk that is within reach of the page.
        self._last_offset = 0

    def masked(self) -> MaskedPage:
        nearby = self._with_neighbours(self._page, None)
        stages, self._last_offset = {chunk.stage for chunk in nearby}, nearby[-1].offset
        if not self._status.is_terminal:
            self._open_handlers = self._stream.open_handlers(stages)

        self._search(self._page, nearby)
        if len(stages) > 1:
            by_stage = defaultdict(list)
            for chunk in self._page:
                by_stage[chunk.stage].append(chunk)
            for stage, chunks in by_stage.items():
                self._search(chunks, self._with_neighbours(chunks, stage))

        changes = defaultdict(list)
        for piece, found in self._replacements.items():
            changes[piece.chunk.offset].append((*piece.span, as_json(replaced(piece.text, sorted(found)))))
        held_from, hold = self._first_hold()
        shown = [
            chunk._replace(json=self._masker.json(replaced(chunk.json, sorted(changes[chunk.offset]))))
            for chunk in self._page
            if chunk.offset < held_from
        ]
        return MaskedPage(shown, hold)

    def _first_hold(self) -> tuple[int, Hold]:
        """Return the offset from which the page is held back. What another sequence has finished needs no hold."""
        end = self._page[-1].offset + 1
        holds = [
            (place[0].chunk.offset, hold)
            for place, hold in self._unfinished
            if place[0].chunk.offset < end and place not in self._finished
        ]
        return min(holds, key=lambda each: (each[0], -each[1]), default=(end, Hold.NONE))

    def _with_neighbours(self, chunks: Sequence[Chunk], stage: str | None) -> list[Chunk]:
        keys = _keys(chunks)
        before = self._within_reach(self._stream.chunks(chunks[0].offset, True, stage), keys)
        after = self._within_reach(self._stream.chunks(chunks[-1].offset, False, stage), keys)
        return [*reversed(before), *chunks, *after]

    def _search(self, own: Sequence[Chunk], nearby: Sequence[Chunk]) -> None:
        """Search the nearby chunks as one sequence for each key that the page's own chunks have."""
        by_key = defaultdict(list)
        for chunk in nearby:
            for piece in _pieces(chunk):
                by_key[piece.key].append(piece)
        for key in _keys(own):
            self._search_joined(by_key[key])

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
        whole = list(self._masker.spans(text))
        spans = whole.copy()

        def place_of(position: int) -> _Place:
            index = bisect_right(ends, position)
            return pieces[index], position - ends[index] + len(pieces[index].text)

        finished = {place_of(start) for start, _ in whole}

        for index, following, is_cut in self._possible_ends(pieces):
            last, end = pieces[index].chunk, ends[index]
            window = max(end - self._masker.reach, 0) if following else 0
            start = window + self._masker.unfinished_from(text[window:end])
            is_long = end - start >= SHORTEST_SECRET
            if start == end or any(first <= start and end < stop for first, stop in whole):
                continue
            if is_long and (is_cut or following is None):
                spans.append((start, end))
            if hold := self._hold(last, following, is_long):
                self._unfinished.append((place_of(start), hold))
                # A whole secret may be the beginning of a longer one.
                finished.discard(place_of(start))
        self._finished |= finished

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

    def _possible_ends(self, pieces: list[_Piece]) -> Iterator[tuple[int, Chunk | None, bool]]:
        """Yield the places where the sequence ends, has been cut by a withdrawal, or may yet be cut by one.

        Each is the index of the piece before it, the chunk after it, and whether it has been cut there.
        """
        first_offset, unsaved = self._page[0].offset, set[str]()
        for index, (last, following) in enumerate(pairwise(piece.chunk for piece in pieces)):
            if self._is_unsaved(last):
                unsaved.add(last.stage)
            if following.offset > last.offset >= first_offset:
                is_cut = self._stream.has_withdrawal(last.offset, following.offset)
                if is_cut or (following.stage not in unsaved and self._is_unsaved(following)):
                    yield index, following, is_cut
        yield len(pieces) - 1, None, False

    def _is_unsaved(self, chunk: Chunk) -> bool:
        return 0 < self._open_handlers.get(chunk.stage, 0) <= chunk.offset

    def _hold(self, last: Chunk, following: Chunk | None, is_long: bool) -> Hold:
        """Decide whether the rest may still come of a secret whose beginning reaches to the end of `last`."""
        if self._status.is_terminal:
            return Hold.NONE
        if following is not None:
            # Any text can end in a secret's first letter, which must not hold up all that another stage emits.
            may_go_on = self._is_unsaved(following) and (is_long or following.stage == last.stage)
        elif last.offset == self._last_offset:
            return Hold.UNTIL_CHUNK_OR_END
        else:
            # Other chunks wait behind this one. A workflow may not go on until its reader has seen and answered them.
            may_go_on = last.stage in self._open_handlers or self._now < last.time + HOLD_SECONDS
        return Hold.UNTIL_ANY_CHANGE if may_go_on else Hold.NONE


def _keys(chunks: Iterable[Chunk]) -> set[str]:
    return {piece.key for chunk in chunks for piece in _pieces(chunk)}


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

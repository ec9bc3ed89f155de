"""Masks secrets in the chunks of a stream, also where a secret is spread over several chunks.

A reader joins texts: those of a whole stream or of one stage, and either plain strings or the strings under one key of
the chunks' objects. Each such sequence is searched as one text, together with enough of the chunks around the page. A
secret is replaced in the chunk where it begins, and its other parts are removed.

A sequence may end in what could be the beginning of a secret, either now or once a retry has withdrawn the chunks that
follow. The chunks from that beginning on are then held back, for as long as the rest of the secret may come. Where the
rest will not come, or came and was withdrawn, a beginning that is long enough to give something away is masked.

A beginning of fewer than `SHORTEST_SECRET` characters is shown once it is no longer held back. Ordinary text often ends
that way, as "thanks" does if a secret begins with "s". Masking it would damage that text, and holding it until the run
ends would hang a workflow that waits for its reader's answer.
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


# A piece, and a position in its text.
_Place = tuple[_Piece, int]
# A start and an end in a piece's text, and what to put there.
_Replacement = tuple[int, int, str]


class _JoinedText:
    """One sequence of pieces as a single text, whose positions can be mapped back to the pieces."""

    def __init__(self, pieces: list[_Piece]) -> None:
        self.pieces = pieces
        self.text = "".join([piece.text for piece in pieces])
        # The position in `text` at which each piece ends.
        self.ends = list(accumulate([len(piece.text) for piece in pieces]))

    def place_of(self, position: int) -> _Place:
        index = bisect_right(self.ends, position)
        piece = self.pieces[index]
        return piece, position - self.ends[index] + len(piece.text)

    def replacements(self, spans: Iterable[tuple[int, int]]) -> Iterator[tuple[_Piece, _Replacement]]:
        """Yield what masks the spans: the placeholder in the piece where a span begins, and "" in its other pieces."""
        masked_to = 0
        for start, end in sorted(spans):
            new = REDACTED if start >= masked_to else ""
            position = max(start, masked_to)
            while position < end:
                piece, offset = self.place_of(position)
                length = min(end - position, len(piece.text) - offset)
                yield piece, (offset, offset + length, new)
                new, position = "", position + length
            masked_to = max(masked_to, end)


class PageMasker:
    """Masks one page of the chunks of a run that has this status."""

    def __init__(
        self, masker: Masker, page: Sequence[Chunk], stream: Stream, status: RunStatus, now: float
    ) -> None:
        self._masker, self._page, self._stream = masker, page, stream
        self._status, self._now = status, now
        self._replacements: dict[_Piece, list[_Replacement]] = defaultdict(list)
        # Where unfinished secrets may begin, and where whole ones do.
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
        """Return the offset from which the page is held back.

        A beginning needs no hold if another sequence has the whole secret at that place, since it is then masked.
        """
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
            joined = _JoinedText(by_key[key])
            for piece, replacement in joined.replacements(self._secret_spans(joined)):
                self._replacements[piece].append(replacement)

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

    def _secret_spans(self, joined: _JoinedText) -> list[tuple[int, int]]:
        """Return the spans to mask in one sequence, and note where its secrets, whole or unfinished, begin."""
        whole = list(self._masker.spans(joined.text))
        spans, finished = whole.copy(), {joined.place_of(start) for start, _ in whole}

        for index, following, is_cut in self._possible_ends(joined.pieces):
            last, end = joined.pieces[index].chunk, joined.ends[index]
            window = max(end - self._masker.reach, 0) if following else 0
            start = window + self._masker.unfinished_from(joined.text[window:end])
            is_long = end - start >= SHORTEST_SECRET
            if start == end or any(first <= start and end < stop for first, stop in whole):
                continue
            if is_long and (is_cut or following is None):
                spans.append((start, end))
            if hold := self._hold(last, following, is_long):
                self._unfinished.append((joined.place_of(start), hold))
                # A whole secret may be the beginning of a longer one.
                finished.discard(joined.place_of(start))
        self._finished |= finished
        return spans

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
        """Return whether a retry would withdraw the chunk, because its handler has saved no progress since."""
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

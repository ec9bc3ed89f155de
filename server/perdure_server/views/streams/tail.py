"""Reads the end of one of a run's streams for the dashboard, with secrets masked. The work is bounded."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from perdure._shared import limits, validation
from perdure_server.core.changes import Chunk
from perdure_server.core.model.run import Run
from perdure_server.store.queries import chunk_reads
from perdure_server.views.reader import ViewReader
from perdure_server.views.streams.skipping_stream import SkippingStream, TooMuchWithdrawn

_MOST_CHUNKS, _MOST_LENGTH, _MOST_PASSAGES = 2_000, 20_000, 50


class Piece(NamedTuple):
    """The joined text of consecutive strings, or the JSON of one other value."""

    text: str
    is_json: bool


class Passage(NamedTuple):
    """Consecutive chunks of one stage."""

    stage: str
    pieces: list[Piece]


class StreamTail(NamedTuple):
    # The names of all the run's streams, and of the one that was read.
    names: list[str]
    name: str
    passages: list[Passage]
    is_whole: bool


def read_tail(reader: ViewReader, run: Run, name: str) -> StreamTail:
    """With no `name`, read the default stream or, if the run has not emitted to that, its first."""
    names = chunk_reads.stream_names(reader.connection, run.id)
    name = name or (names[0] if names and limits.DEFAULT_STREAM not in names else limits.DEFAULT_STREAM)
    validation.check_name(name, "the stream's name")

    stream = SkippingStream(reader, run, name)
    chunks, is_whole = _last_chunks(stream)
    try:
        chunks = stream.masked(chunks).chunks
    except TooMuchWithdrawn:
        # A secret could begin in the chunks that are out of reach, so nothing is safe to show.
        return StreamTail(names, name, [], is_whole=False)

    # Chunks are cut only after masking, since a part of a secret would not be recognised.
    passages = [Passage(stage, list(_pieces(group))) for stage, group in groupby(chunks, attrgetter("stage"))]
    was_cut = _cut_to_length(passages)
    return StreamTail(names, name, passages, is_whole and not was_cut)


def _last_chunks(stream: SkippingStream) -> tuple[list[Chunk], bool]:
    """Return the last chunks in order, and whether they are all that the stream has."""
    found: list[Chunk] = []
    length = passages = 0
    try:
        for chunk in stream.chunks(stream.run.last_offset + 1, backwards=True):
            passages += not found or chunk.stage != found[-1].stage
            if len(found) == _MOST_CHUNKS or length >= _MOST_LENGTH or passages > _MOST_PASSAGES:
                return found[::-1], False
            found.append(chunk)
            length += len(chunk.json)
    except TooMuchWithdrawn:
        return found[::-1], False
    return found[::-1], True


def _pieces(chunks: Iterable[Chunk]) -> Iterator[Piece]:
    texts = (chunk.json.strip() for chunk in chunks)
    for is_string, group in groupby(texts, lambda text: text.startswith('"')):
        if is_string:
            yield Piece("".join(json.loads(f"[{','.join(group)}]")), is_json=False)
        else:
            yield from (Piece(text, is_json=True) for text in group)


def _cut_to_length(passages: list[Passage]) -> bool:
    """Cut off the start of the first piece if the whole is too long, and return whether it was.

    Only the first chunk can have gone over the limit. Later ones may have grown a little in masking.
    """
    excess = sum(len(piece.text) for passage in passages for piece in passage.pieces) - _MOST_LENGTH
    if excess > 0:
        first = passages[0].pieces[0]
        passages[0].pieces[0] = first._replace(text="…" + first.text[excess:])
    return excess > 0

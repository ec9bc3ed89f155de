"""A stored stream that takes a bounded amount of work to read, however many of its chunks have been withdrawn."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property

import sqlalchemy as sa

from perdure_server.core.changes import Chunk
from perdure_server.store import tables
from perdure_server.views.streams.stored_stream import StoredStream

# After this many void chunks in a row, the next chunk that stands is looked up in the index, stage by stage.
_VOID_BEFORE_SKIPPING = 32
# In a stream that more stages have emitted to, that would cost more than it is likely to save.
_MOST_STAGES = 50
# Work is counted in small rows read. A query counts as several, and so does a large row.
_MOST_WORK, _QUERY_WORK, _LENGTH_PER_WORK = 10_000, 20, 2_048

_column = tables.chunks.c
_OF_STREAM = (_column.run_id == sa.bindparam("run_id"), _column.stream == sa.bindparam("stream"))
_NEXT_STAGE = (
    sa.select(_column.stage)
    .where(*_OF_STREAM, _column.stage > sa.bindparam("stage"))
    .order_by(_column.stage)
    .limit(1)
)
_START = sa.bindparam("start", type_=sa.BigInteger)
_OF_STAGE = sa.select(_column.offset).where(*_OF_STREAM, _column.stage == sa.bindparam("stage")).limit(1)
_OFFSET_BEFORE = _OF_STAGE.where(_column.offset < _START).order_by(_column.offset.desc())
_OFFSET_AFTER = _OF_STAGE.where(_column.offset > _START).order_by(_column.offset)


class TooMuchWithdrawn(Exception):
    """Getting past the withdrawn chunks would take too much work."""


class SkippingStream(StoredStream):
    """`chunks`, and `masked` through it, raise `TooMuchWithdrawn` once they have used up the work allowed."""

    _work = 0

    def chunks(self, start: int, backwards: bool = False, stage: str | None = None) -> Iterator[Chunk]:
        while True:
            void_in_a_row = 0
            for row in self.rows(start, backwards=backwards, stage=stage):
                if not self.is_void(row):
                    void_in_a_row = 0
                    yield row
                    continue
                self._spend(1 + len(row.json) // _LENGTH_PER_WORK)
                void_in_a_row += 1
                if void_in_a_row == _VOID_BEFORE_SKIPPING and (stages := [stage] if stage else self._stages):
                    break
            else:
                return

            found = [at for each in stages if (at := self._next_standing(each, row.offset, backwards))]
            if not found:
                return
            start = max(found) + 1 if backwards else min(found) - 1

    def _next_standing(self, stage: str, start: int, backwards: bool) -> int | None:
        """Return the offset of the stage's nearest chunk beyond `start` that has not been withdrawn."""
        resets, void_from = self._resets_by_stage.get(stage, ([], []))
        query = _OFFSET_BEFORE if backwards else _OFFSET_AFTER
        given = {"run_id": self.run.id, "stream": self._name, "stage": stage}
        while offset := self._reader.connection.scalar(query, given | {"start": start}):
            self._spend(_QUERY_WORK)
            index = bisect_right(resets, offset)
            if index == len(resets) or offset < void_from[index]:
                return int(offset)
            start = void_from[index] if backwards else resets[index]
        self._spend(_QUERY_WORK)
        return None

    @cached_property
    def _stages(self) -> list[str]:
        """The stages that have emitted to the stream, or none if there are too many."""
        given, stages = {"run_id": self.run.id, "stream": self._name}, [""]
        while stage := self._reader.connection.scalar(_NEXT_STAGE, given | {"stage": stages[-1]}):
            if len(stages) > _MOST_STAGES:
                return []
            stages.append(stage)
        return stages[1:]

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _MOST_WORK:
            raise TooMuchWithdrawn

"""One stream of a run as it is stored, less the chunks that resets have withdrawn. See `core/runs/streams.py`."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import accumulate

from perdure._shared.enums import StageStatus
from perdure_server.core.changes import RESETS, Chunk
from perdure_server.core.model.run import Run
from perdure_server.masking.masker import Masker
from perdure_server.masking.streams import MaskedPage, PageMasker
from perdure_server.store import tables
from perdure_server.store.queries import chunk_reads
from perdure_server.views import stage_rows
from perdure_server.views.reader import ViewReader

_IS_OPEN = tables.stages.c.status.in_([each.value for each in StageStatus if not each.is_terminal])


class StoredStream:
    def __init__(self, reader: ViewReader, run: Run, name: str) -> None:
        self.run, self._name, self._reader = run, name, reader

    def rows(self, start: int, *, backwards: bool = False, stage: str | None = None) -> Iterator[Chunk]:
        """Yield the chunks beyond the offset `start`, whether they are void or not."""
        return chunk_reads.scan(
            self._reader.connection, self.run.id, self._name, start, backwards=backwards, stage=stage
        )

    def chunks(self, start: int, backwards: bool = False, stage: str | None = None) -> Iterator[Chunk]:
        return (row for row in self.rows(start, backwards=backwards, stage=stage) if not self.is_void(row))

    def resets(self, after: int) -> Iterator[Chunk]:
        if self.run.last_reset > after:
            yield from chunk_reads.scan(self._reader.connection, self.run.id, RESETS, after)

    def last_up_to(self, offset: int, stage: str | None = None, *, of_resets: bool = False) -> Chunk | None:
        name = RESETS if of_resets else self._name
        return chunk_reads.last_up_to(self._reader.connection, self.run.id, name, offset, stage)

    def is_void(self, chunk: Chunk) -> bool:
        if chunk.offset > self.run.last_reset or chunk.stage not in self._resets_by_stage:
            return False
        offsets, void_from = self._resets_by_stage[chunk.stage]
        index = bisect_right(offsets, chunk.offset)
        return index < len(offsets) and void_from[index] <= chunk.offset

    def has_withdrawal(self, after: int, up_to: int) -> bool:
        starts = self._withdrawal_starts
        return bisect_right(starts, after) < bisect_right(starts, up_to)

    def open_handlers(self, stages: Collection[str]) -> dict[str, int]:
        found = stage_rows.each(self._reader, self.run, _IS_OPEN, tables.stages.c.name.in_(list(stages)))
        return {stage.name: stage.first_unsaved_chunk for stage in found if not stage.is_workflow}

    def masked(self, page: Sequence[Chunk]) -> MaskedPage:
        """Return these consecutive chunks with the run's secrets masked. The last few may be held back."""
        if not page or not self._masker.has_secrets:
            return MaskedPage(list(page))
        return PageMasker(self._masker, page, self, self.run.status, self._reader.now).masked()

    @cached_property
    def _masker(self) -> Masker:
        return Masker.of_run(self._reader.connection, self.run.id)

    @cached_property
    def _withdrawal_starts(self) -> list[int]:
        return sorted({start for _, void_from in self._resets_by_stage.values() for start in void_from})

    @cached_property
    def _resets_by_stage(self) -> dict[str, tuple[list[int], list[int]]]:
        """The offsets of each stage's resets and, for each, the lowest offset that it or a later one withdraws."""
        by_stage = defaultdict(list)
        for reset in self.resets(0):
            by_stage[reset.stage].append(reset)
        return {
            stage: (
                [each.offset for each in resets],
                list(accumulate((int(each.json) for each in reversed(resets)), min))[::-1],
            )
            for stage, resets in by_stage.items()
        }

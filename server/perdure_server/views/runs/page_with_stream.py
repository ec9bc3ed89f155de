"""Reads a run's page and the end of one of its streams, in one transaction. A run with no chunks costs no more."""

from dataclasses import dataclass, field

from perdure_server.core.model.run import Run
from perdure_server.views.reader import ViewReader
from perdure_server.views.runs.run_page import RunPage, StageFilter, read_run_page
from perdure_server.views.streams.tail import StreamTail, read_tail


@dataclass(frozen=True)
class _SharedReader(ViewReader):
    """Reads a run only once, however many views ask for it."""

    _read: dict[str, Run] = field(default_factory=dict)

    def run(self, run_id: str) -> Run:
        if run_id not in self._read:
            self._read[run_id] = super().run(run_id)
        return self._read[run_id]


def read_page_with_stream(
    reader: ViewReader, asked: tuple[StageFilter, str]
) -> tuple[RunPage, StreamTail | None]:
    stage_filter, stream = asked
    reader = _SharedReader(reader.connection, reader.app, reader.now, reader.local)
    page, run = read_run_page(reader, stage_filter), reader.run(stage_filter.run_id)
    return page, read_tail(reader, run, stream) if run.last_offset else None

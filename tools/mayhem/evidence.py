"""All that is known once the faults have stopped: the ledger, and the server's view of every run."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from mayhem.ledger import Entry, Event
from perdure import AsyncClient, AttemptView, RunView, StageView

_READS_AT_ONCE = 16


@dataclass(frozen=True)
class Evidence:
    ledger: Sequence[Entry]
    runs: Mapping[str, RunView]
    # How many runs were asked for, numbered from 0.
    offered: int
    delays: Sequence[tuple[float, float]] = ()
    lone_run_seconds: Mapping[str, float] = field(default_factory=dict)
    mishaps: Sequence[str] = ()

    def entries(self, *events: Event) -> list[Entry]:
        return [entry for entry in self.ledger if entry.event in events]

    def stages(self) -> Iterator[tuple[RunView, StageView]]:
        return ((run, stage) for run in self.runs.values() for stage in run.stages.values())

    def stage(self, run_id: str, name: str) -> StageView | None:
        run = self.runs.get(run_id)
        return run.stages.get(name) if run else None

    def attempt(self, entry: Entry) -> AttemptView | None:
        stage = self.stage(entry.run, entry.stage)
        return (
            next((each for each in stage.attempts if each.number == entry.attempt), None) if stage else None
        )


async def read_runs(client: AsyncClient) -> dict[str, RunView]:
    unread = [run.id for run in await client.runs()]
    views: dict[str, RunView] = {}

    async def read() -> None:
        while unread:
            view = await (await client.get_run(unread.pop())).view()
            views[view.id] = view

    await asyncio.gather(*(read() for _ in range(_READS_AT_ONCE)))
    return views

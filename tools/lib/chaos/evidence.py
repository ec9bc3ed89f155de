"""All that is known once the faults have stopped: the ledger, and the server's view of every run."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lib.chaos.bank.records import Bank
from lib.chaos.deployment import Loss
from lib.chaos.ledger import Entry, Event
from perdure import AsyncClient, AttemptView, RunView, StageStatus, StageView

_READS_AT_ONCE = 16


@dataclass(frozen=True)
class Evidence:
    ledger: Sequence[Entry]
    runs: Mapping[str, RunView]
    # How many runs the callers asked for while faults were injected. The runs are numbered from 0.
    offered: int
    # The start and end of each fault that can delay a task on its way to a handler.
    delays: Sequence[tuple[float, float]] = ()
    lone_run_seconds: Mapping[str, float] = field(default_factory=dict)
    crashes: Sequence[str] = ()
    losses: Sequence[Loss] = ()
    # The ledger entries about data that a restore or failover in `losses` removed. These entries are not in `ledger`.
    lost: Sequence[Entry] = ()
    # The transfers among entities. Their runs are not in `runs`.
    bank: Bank = field(default_factory=Bank)

    def entries(self, *events: Event) -> list[Entry]:
        return [entry for entry in self.ledger if entry.event in events]

    def lost_entries(self, *events: Event) -> list[Entry]:
        return [entry for entry in self.lost if entry.event in events]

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


def lease_tag(attempt: AttemptView) -> str:
    """Return the random part of the attempt's execution id. A local step shares it with its workflow's turn."""
    return attempt.execution_id.rpartition(".")[2]


def stored_signals(run: RunView) -> list[Any]:
    """Return the payloads of the signals that the run's waits received, in order."""
    waits = [stage for stage in run.stages.values() if stage.name.partition("#")[0] == "go"]
    return [stage.output for stage in waits if stage.status is StageStatus.COMPLETED]


def stored_result(run: RunView) -> Any:
    return next(stage for stage in reversed([*run.stages.values()]) if not stage.appended_by).output


async def read_runs(client: AsyncClient) -> dict[str, RunView]:
    unread = [run.id for run in await client.runs()]
    views: dict[str, RunView] = {}

    async def read() -> None:
        while unread:
            view = await (await client.get_run(unread.pop())).view()
            views[view.id] = view

    await asyncio.gather(*(read() for _ in range(_READS_AT_ONCE)))
    return views

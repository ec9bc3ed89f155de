"""Loads on a run with many unread signals. On PostgreSQL the calls go through two servers.

Each load makes one measured call for every hundred unread signals. If a call's cost grew with the number of unread
signals, the total cost would grow with the square of the load's size.
"""

import asyncio
from typing import Any

from lib.benchmark.scenarios.bystander import handlers
from lib.benchmark.scenarios.bystander.harness import Harness
from lib.benchmark.scenarios.bystander.loads.pipelines import waiting
from perdure import AsyncRun

_SIGNALS_AT_ONCE = 1000


async def unread_signals(harness: Harness, unread: int) -> None:
    run = await harness.client.start(waiting())
    await _send(run, ["unread"] * unread)
    through_other = await _through_other_server(harness, run)

    async with harness.measuring():
        for _ in range(unread // 200 + 1):
            await run.signal("unread")
            await through_other.signal("unread")


async def signal_names(harness: Harness, names: int) -> None:
    """A workflow reads some of the signals, each of which has a name of its own."""
    harness.add_worker()
    run = await harness.client.start(handlers.read_acknowledgements, names // 100)
    await _send(run, [f"ack-{number}" for number in range(names)])
    through_other = await _through_other_server(harness, run)

    async with harness.measuring():
        await through_other.signal("go")
        await run.result()


async def _send(run: AsyncRun[Any], names: list[str]) -> None:
    for first in range(0, len(names), _SIGNALS_AT_ONCE):
        await asyncio.gather(*map(run.signal, names[first : first + _SIGNALS_AT_ONCE]))


async def _through_other_server(harness: Harness, run: AsyncRun[Any]) -> AsyncRun[Any]:
    return await harness.add_server().get_run(run.id) if harness.settings.postgres else run

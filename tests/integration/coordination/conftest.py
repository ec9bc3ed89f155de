import asyncio

import pytest

from perdure import Failure, workflow


@pytest.fixture
def events():
    return []


@pytest.fixture
def note(timed, events):
    """A handler that adds its input to `events`."""

    @timed.handler
    def note(event):
        events.append(event)

    return note


@pytest.fixture
def job(timed, note):
    """A workflow that notes its begin, waits for the signal "go", and notes its end. It takes 10 s to compensate."""

    @timed.app.workflow
    async def job(name: str) -> str:
        await note(f"{name} begins")
        try:
            if await workflow.wait_for_signal("go") == "fail":
                raise Failure(f"{name} was told to fail")
        except asyncio.CancelledError:
            await asyncio.sleep(10)
            await note(f"{name} compensated")
            raise
        await note(f"{name} ends")
        return name

    return job

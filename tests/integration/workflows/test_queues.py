"""`continue_as_new` never loses the items of an `asyncio.Queue`."""

import asyncio

import pytest

from perdure import App, workflow
from tests.integration.workflows.test_deploys import deploy


def inbox(*, passes_on):
    app = App()

    @app.workflow
    async def main(carried: list[str] | None):
        if carried is not None:
            return carried
        queue = asyncio.Queue()

        async def listen():
            while True:
                queue.put_nowait(await workflow.wait_for_signal("add", str))

        asyncio.create_task(listen())
        await asyncio.sleep(60)
        workflow.continue_as_new([queue.get_nowait() for _ in range(queue.qsize())] if passes_on else [])

    return app


@pytest.mark.slow
def test_queued_signals_stall_a_continuation_until_the_code_passes_them_on(timed):
    timed.app = inbox(passes_on=False)
    run = timed.start("main")
    for item in "abc":
        run.signal("add", item)
    timed.advance(61)

    view = run.view()
    assert view.stages["main"].status == "STALLED"
    assert f"3 items in the asyncio.Queue that it made at {__file__}, line 18" in view.waiting_on
    assert deploy(timed, inbox(passes_on=True), run).result(10) == ["a", "b", "c"]


def test_an_item_that_a_task_puts_back_when_it_is_cancelled_stalls_it_too(timed):
    @timed.app.workflow
    async def main():
        queue = asyncio.LifoQueue()

        async def consume():
            try:
                await asyncio.sleep(600)
            finally:
                queue.put_nowait("unfinished")

        asyncio.create_task(consume())
        await asyncio.sleep(1)
        workflow.continue_as_new()

    run = timed.start(main)
    timed.advance(2)
    assert "1 item in the asyncio.Queue" in run.view().waiting_on


@pytest.mark.parametrize("left", ["an abandoned queue", "as_completed"])
def test_items_that_the_code_cannot_reach_stall_nothing(timed, left):
    @timed.app.workflow
    async def main(is_first: bool):
        if not is_first:
            return "continued"
        if left == "as_completed":
            results = asyncio.as_completed([asyncio.sleep(1), asyncio.sleep(2)])
            await next(iter(results))
        else:
            queue = asyncio.Queue()
            queue.put_nowait(queue)
            del queue
        await asyncio.sleep(5)
        workflow.continue_as_new(False)

    assert timed.start(main, True).result(10) == "continued"

"""A workflow whose one step runs on the worker under test."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lib.conformance.assertions import expect
from lib.conformance.harness import Harness, Hold
from perdure import App, Run, Worker, workflow
from perdure._util.background import in_background

_workflows = App()


@_workflows.workflow(name="hold_in_a_workflow")
async def _hold_in_a_workflow(given: Any) -> None:
    await workflow.call("hold", given)


@contextmanager
def cancelled_step_still_running(harness: Harness) -> Iterator[tuple[Run[None], Hold]]:
    """Yield a cancelled run whose step is still running: its handler got the cancellation, and ignores it."""
    hold = harness.hold()
    with in_background("workflows", Worker(_workflows, harness.server.address, api_key="", tls=False)):
        run = harness.client.start(_hold_in_a_workflow, hold.input(deaf=True))
        hold.await_start()
        run.cancel()
        expect(hold.await_reason(), "CANCELLED", "the reason")
        yield run, hold

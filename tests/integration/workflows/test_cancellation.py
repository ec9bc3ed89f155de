import asyncio
import gc
import threading
import time
from contextlib import suppress

import pytest

from lib.processes import wait_until
from perdure import Conflict, Context, Failure, RunCancelled, workflow
from tests.support.cluster import stage_when, statuses
from tests.support.timed import DAY


@pytest.fixture
def saga(timed):
    """A workflow and its child workflow, which both compensate. Gives the workflow, and the list of what was undone."""
    undone = []

    @timed.handler
    def undo(what: str):
        undone.append(what)

    @timed.app.workflow
    async def child():
        try:
            await workflow.wait_for_signal("never")
        except asyncio.CancelledError:
            await asyncio.sleep(60)
            await undo("child")
            raise

    @timed.app.workflow
    async def main(swallow: bool = False):
        try:
            await asyncio.gather(child(), asyncio.sleep(DAY))
        except asyncio.CancelledError:
            await asyncio.sleep(60)
            await undo("main")
            if not swallow:
                raise

    return main, undone


@pytest.mark.parametrize("swallow", [False, True])
def test_cancel_reaches_children_first_and_once_and_the_run_always_ends_cancelled(timed, saga, swallow):
    main, undone = saga
    run = timed.start(main, swallow)
    run.pause()
    run.cancel()
    timed.advance(30)
    assert run.view().status == "CANCELLING"
    assert run.view().waiting_on.startswith("cancelling; stage 'sleep")

    for action in (run.pause, run.rerun):
        with pytest.raises(Conflict, match="is being cancelled"):
            action()
    for _ in range(3):
        run.cancel()
        timed.advance(30)

    with pytest.raises(RunCancelled):
        run.result(10)
    assert undone == ["child", "main"]


def test_force_skips_compensation_even_once_it_has_begun(timed, saga):
    main, undone = saga
    at_once, later = timed.start(main), timed.start(main)
    at_once.cancel(force=True)
    later.cancel()
    timed.advance(30)
    later.cancel(force=True)

    timed.advance(DAY)
    assert [run.view().status for run in (at_once, later)] == ["CANCELLED"] * 2
    assert (undone, set(statuses(at_once.view()).values())) == ([], {"CANCELLED"})


def test_a_workflow_that_has_not_started_is_cancelled_at_once(cluster):
    run = cluster.start("a-workflow-with-no-worker")
    run.cancel()
    assert run.view().status == "CANCELLED"


def test_a_step_asked_for_before_the_code_hears_of_the_cancel_never_runs(timed):
    @timed.app.workflow
    async def main():
        await workflow.wait_for_signal("go")
        await workflow.call("echo")

    run = timed.start(main)
    run.pause()
    run.signal("go")
    run.cancel()

    view = run.wait(10)
    assert (view.status, view.stages["main"].status) == ("CANCELLED", "CANCELLED")
    assert "echo" not in view.stages or view.stages["echo"].attempts == []


@pytest.mark.parametrize("by", ["the run's cancel", "a timeout in the code"])
@pytest.mark.slow
def test_compensation_never_overtakes_a_step_that_is_slow_to_stop(own_cluster, by):
    cluster = own_cluster(lease_seconds=1.5)
    events, began = [], threading.Event()

    @cluster.handler
    def stubborn(ctx: Context):
        began.set()
        ctx.cancellation.wait(60)
        time.sleep(2.5)
        events.append("stopped")

    @cluster.handler
    def undo():
        events.append("undone")

    @cluster.app.workflow
    async def main():
        step = asyncio.create_task(stubborn())
        try:
            await workflow.wait_for_signal("begun")
            await asyncio.wait_for(step, 0.1)
        finally:
            await undo()

    run = cluster.start(main)
    assert began.wait(30)
    run.cancel() if by == "the run's cancel" else run.signal("begun")

    stage_when(run, "main", lambda stage: stage.waiting_on == "waiting for its step 'stubborn' to stop")
    run.wait(30)
    assert events == ["stopped", "undone"]


@pytest.mark.slow
def test_the_await_on_a_cancelled_step_ends_when_its_lease_is_lost(own_cluster):
    cluster = own_cluster(lease_seconds=1)

    @cluster.app.workflow
    async def main():
        await workflow.call("h")

    run = cluster.start(main)
    cluster.raw.lease()
    run.cancel()
    assert run.wait(30).status == "CANCELLED"


def test_eviction_schedules_nothing_not_even_from_finally(cluster):
    ran = []

    @cluster.handler
    def clean_up(name: str):
        ran.append(name)

    @cluster.app.workflow
    async def main(name: str):
        try:
            await workflow.wait_for_signal("go")
        finally:
            workflow.log.info("leaving")
            workflow.values["left"] = True
            await clean_up(name)

    @cluster.app.workflow
    async def undying():
        while True:
            try:
                return await workflow.wait_for_signal("go")
            except BaseException:
                await clean_up("undying")

    cluster.serve(cached_workflows=1)
    runs = [cluster.start(undying), *(cluster.start(main, name) for name in "abc")]
    wait_until(lambda: all(run.view().stage_count == 2 for run in runs))
    assert [(run.logs(), run.view().values) for run in runs] == [([], {})] * 4

    for run in runs:
        run.signal("go")
        run.result(30)
    assert ran == ["a", "b", "c"]


def test_a_parent_compensates_though_its_child_fails_to(timed):
    @timed.app.workflow
    async def child():
        try:
            await workflow.wait_for_signal("never")
        finally:
            raise Failure("The undo failed.")

    @timed.app.workflow
    async def main():
        try:
            await child()
        except (Exception, asyncio.CancelledError):
            await workflow.call("echo")
            raise

    run = timed.start(main)
    run.cancel()
    assert statuses(run.wait(10)) == {
        "main": "CANCELLED",
        "child": "FAILED",
        "never": "CANCELLED",
        "echo": "COMPLETED",
    }


def test_a_task_groups_child_is_cancelled_once_and_compensates(timed):
    async def saga():
        try:
            await workflow.call("unserved")
        finally:
            await workflow.call("echo")

    @timed.app.workflow
    async def main():
        async with asyncio.TaskGroup() as group:
            group.create_task(saga())
            await asyncio.sleep(1)
            await workflow.call("unserved")

    run = timed.start(main)
    timed.advance(1)
    run.cancel()
    assert statuses(run.wait(10))["echo"] == "COMPLETED"


def test_compensation_waits_for_every_step_of_a_gather_to_stop(cluster):
    @cluster.app.workflow
    async def main():
        both = asyncio.gather(workflow.call("h"), asyncio.sleep(DAY))
        await workflow.wait_for_signal("give up")
        both.cancel()
        try:
            await both
        finally:
            await asyncio.gather(workflow.call("undo"))

    run = cluster.start(main)
    slow = cluster.raw.lease()
    run.signal("give up")
    assert stage_when(run, "undo", "PENDING").waiting_on == "waiting for stage 'h' to stop"

    cluster.raw.report(slow, released={})
    cluster.raw.succeed(cluster.raw.lease("undo"))


def test_an_abandoned_async_generator_never_runs_in_another_workflow(timed):
    closed = []

    async def pages():
        try:
            yield 1
        finally:
            closed.append(workflow.run_id)
            await workflow.call("echo")

    @timed.app.workflow
    async def abandons():
        cycle = [pages()]
        cycle.append(cycle)
        await anext(cycle[0])

    @timed.app.workflow
    async def collects():
        gc.collect()
        await asyncio.sleep(1)

    first, second = timed.start(abandons), timed.start(collects)
    assert (closed, list(first.view().stages), list(second.wait(10).stages)) == (
        [first.id],
        ["abandons"],
        ["collects", "sleep"],
    )


def test_code_that_has_swallowed_its_timeout_does_not_continue_as_new(timed, work):
    @timed.app.workflow(timeout=10)
    async def main():
        await work("begin")
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(60)
        workflow.continue_as_new()

    view = timed.start(main).wait(10)
    assert (view.status, view.error.code, work.calls) == ("FAILED", "TIMEOUT", ["begin"])

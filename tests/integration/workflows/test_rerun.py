import asyncio
from contextlib import suppress

import pytest

from perdure import Conflict, Failure, Pipeline, Retry, workflow
from tests.support.cluster import execute, statuses
from tests.support.timed import HOUR


def test_a_failed_workflow_goes_on_from_the_step_that_failed(timed, work):
    @timed.app.workflow
    async def child():
        return [await work("b"), await work("c")]

    @timed.app.workflow
    async def main():
        return [await work("a"), await child(), await work("d")]

    work.broken.add("c")
    run = timed.start(Pipeline("p").stage("main", main).stage("after", "echo"))
    assert run.wait(10).status == "FAILED"

    work.broken.clear()
    run.rerun()
    assert run.result(10) == {"main": ["a", ["b", "c"], "d"]}
    assert (work.calls, work.keys[2]) == (["a", "b", "c", "c", "d"], work.keys[3])


def test_parallel_steps_that_finished_are_kept_and_those_that_were_cut_short_go_on(timed, work):
    @timed.app.workflow
    async def main():
        return await asyncio.gather(work("bad"), work("good"), workflow.wait_for_signal("s"))

    work.broken.add("bad")
    run = timed.start(main)
    assert statuses(run.wait(10))["s"] == "CANCELLED"
    good_had_finished = statuses(run.view())["do#2"] == "COMPLETED"

    work.broken.clear()
    run.rerun()
    run.signal("s", 1)
    assert run.result(10) == ["bad", "good", 1]
    assert work.calls.count("good") == 1 or not good_had_finished


def test_it_goes_on_from_the_line_that_failed_once_that_is_mended(timed, work):
    @timed.app.workflow
    async def main():
        first = await work("a")
        assert not work.broken
        return [first, await work("b")]

    work.broken.add("the code")
    run = timed.start(main)
    assert run.wait(10).error.code == "UNHANDLED_EXCEPTION"

    work.broken.clear()
    run.rerun()
    assert (run.result(10), work.calls) == (["a", "b"], ["a", "b"])


@pytest.mark.parametrize("broken", ["ship", "the code"])
def test_a_workflow_that_compensated_is_rerun_only_by_force_or_afresh(timed, work, broken):
    @timed.app.workflow
    async def main():
        await work("reserve")
        try:
            assert "the code" not in work.broken
            return await work("ship")
        except Exception:
            await work("release")
            raise

    work.broken.add(broken)
    forced, afresh = timed.start(main), timed.start(main)
    before = forced.wait(10)
    work.broken.clear()
    with pytest.raises(Conflict, match=r"went on to start step 'do#\d', perhaps to compensate"):
        forced.rerun()
    assert forced.view() == before

    work.calls.clear()
    forced.rerun(force=True)
    assert (forced.result(10), work.calls) == ("ship", ["ship"])
    afresh.rerun("main")
    assert (afresh.result(10), work.calls) == ("ship", ["ship", "reserve", "ship"])


def test_a_timeout_that_failed_it_counts_anew(timed):
    @timed.app.workflow
    async def main():
        async with asyncio.timeout(HOUR):
            return await workflow.wait_for_signal("s")

    run = timed.start(main)
    assert run.wait(10).error.code == "TIMEOUT"

    run.rerun()
    timed.advance(HOUR - 1)
    assert (run.signal("s", 1), run.result(10)) == ("DELIVERED", 1)


def test_a_step_can_be_rerun_by_name_but_not_skipped(timed, work):
    @timed.app.workflow
    async def main():
        await workflow.approval("review")
        return await work("a")

    run = timed.start(main)
    with pytest.raises(Conflict, match="is a step of a workflow"):
        run.skip("review")
    run.reject("review", reason="Not yet.")
    assert run.wait(10).status == "FAILED"

    run.rerun("review")
    run.approve("review")
    assert run.result(10) == "a"

    with pytest.raises(Conflict, match="went on to start step 'do'"):
        run.rerun("review")
    run.rerun("do")
    assert (run.result(10), work.calls) == ("a", ["a", "a"])


def test_skipping_a_workflow_cancels_its_steps(timed):
    @timed.app.workflow
    async def main():
        await workflow.approval("review")

    run = timed.start(Pipeline("p").stage("main", main).stage("after", "echo"))
    run.skip("main")
    assert statuses(run.wait(10)) == {"main": "SKIPPED", "after": "COMPLETED", "review": "CANCELLED"}


def test_continue_as_new_keeps_the_run_its_context_and_unread_signals_and_nothing_else(timed, work, db):
    @timed.app.workflow
    async def count(n: int):
        workflow.values["seen"] = [*workflow.values.get("seen", []), await workflow.wait_for_signal("s")]
        listening = asyncio.create_task(workflow.wait_for_signal("other"))
        await work("a")
        return [n, listening.done()] if n == 20 else workflow.continue_as_new(n + 1)

    @timed.app.workflow
    async def main():
        return await count(1)

    run_id = timed.start(main).id
    for n in range(19):
        timed.client.get_run(run_id).signal("s", n, id=str(n))
    timed.restart(after=1)

    run = timed.client.get_run(run_id)
    assert (list(run.view().stages), run.signal("s", id="0")) == (["main", "count", "s"], "DUPLICATE")
    run.signal("s", 19)
    assert run.result(10) == [20, False]
    assert (run.view().values["seen"], len(set(work.keys))) == (list(range(20)), 20)
    assert execute(db, "SELECT count(*) FROM perdure_stages") == [(5,)]


def test_a_signal_that_comes_as_it_continues_is_carried_over(timed):
    @timed.app.workflow
    async def main(first: bool):
        listening = asyncio.create_task(workflow.wait_for_signal("s"))
        if first:
            await workflow.wait_for_signal("roll over")
            workflow.continue_as_new(False)
        return await listening

    run = timed.start(main, True)
    run.pause()
    assert [run.signal("roll over"), run.signal("s", "carried")] == ["DELIVERED"] * 2
    run.resume()
    assert run.result(10) == "carried"


def test_a_step_that_a_cancel_ended_can_be_rerun_by_name(timed):
    @timed.app.workflow
    async def main():
        return (await workflow.approval("review")).by

    run = timed.start(main)
    run.cancel()
    run.wait(10)

    run.rerun("review")
    run.approve("review", by="manager")
    assert run.result(10) == "manager"


def test_a_workflow_that_is_retried_gets_its_signals_again(timed, work):
    @timed.app.workflow(retry=Retry())
    async def main():
        return await work(await workflow.wait_for_signal("s"))

    work.broken.add("paid")
    run = timed.start(main)
    run.signal("s", "paid")
    timed.advance()
    work.broken.clear()
    assert run.result(10) == "paid"


def test_a_step_that_timed_out_goes_on_with_a_new_timeout_when_it_is_rerun_by_name(timed, work):
    @timed.app.workflow
    async def main():
        async with asyncio.timeout(HOUR):
            return await work.options(retry=Retry(max_retries=99, interval=2 * HOUR))("ship")

    work.broken.add("ship")
    run = timed.start(main)
    timed.advance(HOUR)
    assert run.wait(10).error.code == "TIMEOUT"

    work.broken.clear()
    run.rerun("do")
    assert run.result(10) == "ship"


def test_a_cancelled_step_is_not_rerun_behind_its_compensation(timed, work):
    @timed.app.workflow(timeout=HOUR)
    async def main():
        try:
            await work.options(retry=Retry(max_retries=99, interval=2 * HOUR))("hold")
        finally:
            await work("release")
            await asyncio.sleep(HOUR)

    work.broken.add("hold")
    run = timed.start(main)
    timed.advance(HOUR)
    with pytest.raises(Conflict, match="perhaps to compensate"):
        run.rerun("do")
    assert work.calls == ["hold", "release"]


def test_rerunning_a_compensation_does_not_revive_the_steps_that_the_cancel_ended(timed, work):
    @timed.app.workflow
    async def main():
        holding = asyncio.create_task(work.options(retry=Retry(max_retries=99, interval=HOUR))("hold"))
        try:
            await asyncio.wait([holding])
        finally:
            await work.options(name="release")("release")

    work.broken.update(["hold", "release"])
    run = timed.start(main)
    run.cancel()
    run.wait(10)

    work.broken.clear()
    run.rerun("release")
    assert (run.wait(10).status, work.calls) == ("CANCELLED", ["hold", "release", "release"])


def test_a_retry_still_tells_the_code_that_a_step_which_it_had_cancelled_has_stopped(timed, work):
    @timed.app.workflow
    async def child():
        try:
            await workflow.wait_for_signal("never")
        finally:
            await asyncio.sleep(60)

    async def give_up_on_the_child():
        with suppress(TimeoutError):
            await asyncio.wait_for(child(), 10)

    async def fail_while_the_child_stops():
        await asyncio.sleep(20)
        return await work("flaky")

    @timed.app.workflow(retry=Retry(max_retries=1))
    async def main():
        return await asyncio.gather(give_up_on_the_child(), fail_while_the_child_stops())

    work.broken_once.add("flaky")
    assert timed.start(main).result(10) == [None, "flaky"]


@pytest.mark.parametrize("asked", ["before the first failure", "after it"])
def test_a_step_whose_failure_another_task_has_cleaned_up_after_does_not_run_again(timed, work, asked):
    @timed.app.workflow
    async def acquire():
        await asyncio.sleep(20)
        await work("acquire")

    async def hold():
        await asyncio.sleep(0 if asked == "before the first failure" else 20)
        with suppress(Failure):
            try:
                await acquire()
            finally:
                await work("release")

    async def fail_first():
        await asyncio.sleep(10)
        return await work("first")

    @timed.app.workflow
    async def main():
        holding = asyncio.create_task(hold())
        first = asyncio.create_task(fail_first())
        await asyncio.wait([holding, first])
        return first.result()

    work.broken.update(["first", "acquire"])
    run = timed.start(main)
    assert run.wait(10).error.message == "first is broken"

    work.broken.clear()
    run.rerun()
    assert (run.result(10), work.calls) == ("first", ["first", "acquire", "release", "first"])


def test_a_step_is_not_rerun_beside_the_compensation_that_undoes_it(timed, work):
    @timed.app.workflow(timeout=10)
    async def main():
        try:
            await asyncio.wait([asyncio.create_task(workflow.call("acquire"))])
        finally:
            await asyncio.sleep(60)
            await work("release")

    run = timed.start(main)
    timed.advance(20)
    with pytest.raises(Conflict, match="may be compensating for step 'acquire'"):
        run.rerun("acquire")
    assert (run.wait(10).status, work.calls) == ("FAILED", ["release"])


def test_a_child_that_is_rerun_by_force_while_its_parent_compensates_gives_its_signal_back(timed):
    @timed.app.workflow
    async def relay():
        return await workflow.wait_for_signal("event")

    @timed.app.workflow(timeout=10)
    async def main():
        try:
            await asyncio.wait([asyncio.create_task(relay())])
        finally:
            await asyncio.sleep(60)

    run = timed.start(main)
    timed.advance(20)
    run.rerun("relay", force=True)
    run.signal("event")
    view = run.wait(10)
    assert (view.stages["relay"].status, len(view.unread_signals)) == ("COMPLETED", 1)


def test_a_forced_rerun_under_a_workflow_that_is_being_skipped_does_not_keep_it_open(timed, work):
    @timed.app.workflow
    async def grandchild():
        await workflow.wait_for_signal("never")

    @timed.app.workflow
    async def child():
        try:
            await grandchild()
        finally:
            await asyncio.sleep(60)
            await work("release")

    @timed.app.workflow
    async def main():
        await child()

    run = timed.start(main)
    timed.advance()
    run.skip("main")
    timed.advance(1)
    assert statuses(run.view())["grandchild"] == "CANCELLED"

    run.rerun("grandchild", force=True)
    timed.advance(HOUR)
    assert (statuses(run.view())["main"], work.calls) == ("SKIPPED", ["release"])


def test_a_wait_that_a_stop_has_cancelled_is_not_rerun_while_its_workflow_cleans_up(timed):
    @timed.app.workflow(timeout=10)
    async def main():
        listener = asyncio.create_task(workflow.wait_for_signal("go"))
        try:
            await asyncio.sleep(1)
        finally:
            await asyncio.sleep(60)
        await listener

    run = timed.start(main)
    timed.advance(20)
    run.signal("go")
    with pytest.raises(Conflict, match="is being stopped"):
        run.rerun("go")
    assert len(run.wait(10).unread_signals) == 1

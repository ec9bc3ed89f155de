"""However a workflow is stopped, short of force, its code is cancelled first, and clean-up is never cut off."""

import asyncio
from asyncio import wait_for
from contextlib import asynccontextmanager, suppress

import pytest

from perdure import Conflict, Failure, InvalidRequest, Pipeline, Retry, workflow
from tests.support.cluster import statuses
from tests.support.timed import DAY, HOUR, at


@pytest.fixture
def holder(timed, work):
    @timed.app.workflow
    async def hold(name: str = "it"):
        await work(f"hold {name}")
        try:
            await workflow.wait_for_signal("never")
        except asyncio.CancelledError:
            await asyncio.sleep(60)
            await work(f"release {name}")
            raise

    return hold


@pytest.mark.parametrize("cancel_comes", ["with the signal", "between two turns"])
def test_a_cancel_that_meets_continue_as_new_reaches_the_code_once(timed, work, cancel_comes):
    @timed.app.workflow
    async def stubborn():
        try:
            await workflow.wait_for_signal("never")
        finally:
            await asyncio.sleep(60)

    @timed.app.workflow
    async def entity(count: int):
        if cancel_comes == "between two turns" and not count:
            asyncio.create_task(stubborn())
        try:
            await workflow.wait_for_signal("event")
        except asyncio.CancelledError:
            await work(f"release {count}")
            raise
        workflow.continue_as_new(count + 1)

    run = timed.start(entity, 0)
    if cancel_comes == "with the signal":
        run.pause()
    run.signal("event")
    timed.advance()
    run.cancel()
    assert (run.wait(10).status, work.calls) == ("CANCELLED", ["release 1"])


def test_a_cancel_that_comes_while_a_continuation_waits_for_a_shield_reaches_the_restarted_code(timed, work):
    @timed.app.workflow
    async def main(count: int):
        if not count:
            asyncio.shield(work_later())
            workflow.continue_as_new(1)
        try:
            await workflow.wait_for_signal("never")
        finally:
            await work("release")

    async def work_later():
        await asyncio.sleep(60)
        await work("shielded")

    run = timed.start(main, 0)
    run.cancel()
    assert (run.wait(10).status, work.calls) == ("CANCELLED", ["shielded", "release"])


def test_a_task_group_that_fails_during_a_cancel_does_not_cut_the_compensation_short(timed, work):
    async def fail_when_cancelled():
        try:
            await workflow.wait_for_signal("never")
        except asyncio.CancelledError:
            raise Failure("interrupted") from None

    @timed.app.workflow
    async def main():
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(fail_when_cancelled())
        finally:
            await work("release")
            await work("notify")

    run = timed.start(main)
    run.cancel()
    run.wait(10)
    assert work.calls == ["release", "notify"]


def test_a_timeout_is_a_timeout_even_after_a_task_group_has_failed_inside_it(timed):
    async def fail():
        raise Failure("no stock")

    @timed.app.workflow
    async def main():
        try:
            async with asyncio.timeout(10):
                with suppress(ExceptionGroup):
                    async with asyncio.TaskGroup() as group:
                        group.create_task(fail())
                await asyncio.sleep(60)
        except TimeoutError:
            return "timed out"

    assert timed.start(main).result(10) == "timed out"


def test_wait_for_runs_its_coroutine_in_the_callers_task_on_every_version_of_python(timed):
    async def current_task():
        return asyncio.current_task()

    @timed.app.workflow
    async def main():
        return await wait_for(current_task(), 10) is asyncio.current_task()

    assert timed.start(main).result(10) is True


@pytest.mark.parametrize("how", ["returns", "fails", "is retried", "continues"])
@pytest.mark.parametrize("in_child", [False, True])
def test_what_is_open_when_a_workflow_ends_compensates_first(timed, work, holder, how, in_child):
    @timed.app.workflow(retry=Retry(max_retries=1) if how == "is retried" else None)
    async def main(is_first: bool):
        if not is_first:
            return await work("next")

        asyncio.create_task((holder if in_child else holder.fn)())
        await asyncio.sleep(1)
        if how == "continues":
            workflow.continue_as_new(False)
        if how != "returns":
            await work("fail")
            await asyncio.sleep(1)

    work.broken_once.add("fail")
    run = timed.start(main, True)
    assert run.wait(10).status == ("FAILED" if how == "fails" else "COMPLETED")
    expected = ["hold it", "release it"] * (2 if how == "is retried" else 1) + ["next"] * (how == "continues")
    assert [each for each in work.effects() if each != "fail"] == expected


def test_a_workflow_says_that_it_waits_for_a_child_before_it_continues(timed, holder):
    @timed.app.workflow
    async def main():
        asyncio.create_task(holder())
        await workflow.wait_for_signal("go")
        workflow.continue_as_new()

    run = timed.start(main)
    run.signal("go")
    timed.advance(1)
    assert run.view().stages["main"].waiting_on == "waiting for its step 'hold', before it continues as new"


def test_a_timeout_lets_the_code_and_its_children_compensate_and_still_fails_it(timed, work, holder):
    @timed.app.workflow(timeout=HOUR, retry=Retry())
    async def main():
        try:
            await holder()
        except asyncio.CancelledError:
            return await work("swallowed")

    run = timed.start(main)
    timed.advance(HOUR + 1)
    assert "workflow 'main': it has timed out" in run.view().waiting_on
    view = run.wait(10)
    assert (view.status, view.error.code) == ("FAILED", "TIMEOUT")
    assert work.calls == ["hold it", "release it", "swallowed"]


def test_a_workflow_that_timed_out_without_compensating_goes_on_from_there_when_it_is_rerun(timed, work):
    @timed.app.workflow(timeout=HOUR)
    async def main():
        await work("pay")
        return await workflow.wait_for_signal("shipped")

    run = timed.start(main)
    assert run.wait(10).error.code == "TIMEOUT"
    run.rerun()
    run.signal("shipped", "parcel")
    assert (run.result(10), work.calls) == ("parcel", ["pay"])


@pytest.mark.parametrize("stop", ["cancel", "timeout"])
def test_a_workflow_that_waits_for_its_retry_is_cancelled_at_the_step_that_failed(timed, work, stop):
    @timed.app.workflow(retry=Retry(interval=DAY), timeout=HOUR)
    async def main():
        try:
            await work("ship")
        except asyncio.CancelledError:
            await work("release")
            raise

    work.broken.add("ship")
    run = timed.start(main)
    assert run.view().stages["main"].status == "RETRY_SCHEDULED"
    if stop == "cancel":
        run.cancel()
    assert run.wait(10).status == ("CANCELLED" if stop == "cancel" else "FAILED")
    assert work.calls == ["ship", "release"]


def test_a_skipped_workflow_compensates_before_the_next_stage_runs(timed, work, holder):
    run = timed.start(Pipeline("p").stage("hold", holder).stage("after", work, "after"))
    run.skip("hold")
    assert (run.result(10), statuses(run.view())["hold"]) == ("after", "SKIPPED")
    assert work.calls == ["hold it", "release it", "after"]


@pytest.mark.parametrize("named", ["before", "hold"])
@pytest.mark.parametrize("force", [False, True])
def test_a_rerun_waits_for_the_workflows_that_it_discards_unless_it_is_forced(
    timed, work, holder, named, force
):
    run = timed.start(Pipeline("p").stage("before", work, "before").stage("hold", holder))
    work.calls.clear()
    run.rerun(named, force=force)
    if not force:
        with pytest.raises(Conflict, match="already has a rerun"):
            run.rerun(named)

    timed.advance(HOUR)
    assert work.calls == ["release it"] * (not force) + ["before"] * (named == "before") + ["hold it"]
    assert run.view().waiting_on == "stage 'never': waiting for signal 'never'"


def test_a_cancel_overtakes_a_rerun_that_is_waiting(timed, work, holder):
    run = timed.start(holder)
    run.rerun("hold")
    run.cancel()
    assert (run.wait(10).status, work.calls) == ("CANCELLED", ["hold it", "release it"])


async def refund(work):
    await work("refund 1")
    await asyncio.sleep(HOUR)
    await work("refund 2")


async def in_except(work):
    try:
        await work("broken")
    except Failure:
        await refund(work)


async def in_tasks_of_an_except(work):
    try:
        await work("broken")
    except Failure:
        await asyncio.gather(refund(work))


async def in_finally(work):
    try:
        await asyncio.sleep(0)
    finally:
        await refund(work)


async def in_aexit(work):
    @asynccontextmanager
    async def refunding():
        yield
        await refund(work)

    async with refunding():
        pass


async def shielded(work):
    await asyncio.shield(refund(work))


async def shielded_gather(work):
    await asyncio.shield(asyncio.gather(refund(work)))


async def shielded_later(work):
    task = asyncio.create_task(refund(work))
    await asyncio.sleep(1)
    await asyncio.shield(task)


async def shielded_and_left_behind(work):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(asyncio.shield(refund(work)), 1)


PROTECTED = [
    in_except,
    in_tasks_of_an_except,
    in_finally,
    in_aexit,
    shielded,
    shielded_gather,
    shielded_later,
    shielded_and_left_behind,
]


@pytest.mark.slow
def test_a_cancel_lets_protected_work_finish_and_only_force_stops_it(timed, work):
    @timed.app.workflow
    async def main(index: int):
        try:
            await PROTECTED[index](work)
            await workflow.call("unserved")
        except asyncio.CancelledError:
            await work("cancelled")
            raise

    work.broken.add("broken")
    for index, protected in enumerate(PROTECTED):
        for force in (False, True):
            work.calls.clear()
            run = timed.start(main, index)
            timed.advance(60)
            run.cancel(force=force)
            assert run.wait(10).status == "CANCELLED"
            expected = ["refund 1"] if force else ["cancelled", "refund 1", "refund 2"]
            assert sorted(set(work.calls) - {"broken"}) == expected, protected.__name__
            assert work.calls.count("cancelled") == (not force)


@pytest.mark.parametrize("how", ["shield", "except"])
def test_a_cancel_leaves_a_protected_handler_running(cluster, how):
    @cluster.app.workflow
    async def main():
        try:
            if how == "shield":
                await asyncio.shield(workflow.call("h"))
            raise Failure("out of stock")
        except Failure:
            await workflow.call("h")
            raise

    run = cluster.start(main)
    task = cluster.raw.lease()
    run.cancel()
    cluster.raw.succeed(task, "refunded")
    view = run.wait(30)
    assert (view.status, view.stages["h"].output) == ("CANCELLED", "refunded")


def test_compensation_for_a_failure_that_the_code_had_not_seen_is_not_cut_off(cluster):
    @cluster.app.workflow
    async def main():
        try:
            await workflow.call("h")
        except Failure:
            await workflow.call("refund")
            raise

    run = cluster.start(main)
    task = cluster.raw.lease()
    run.pause()
    cluster.raw.report(task, failure={})
    run.cancel()
    cluster.raw.succeed(cluster.raw.lease("refund"))
    assert statuses(run.wait(30))["refund"] == "COMPLETED"


def test_code_that_would_return_before_it_hears_of_the_cancel_is_cancelled_at_its_last_await(timed, work):
    @timed.app.workflow
    async def main():
        try:
            return await workflow.wait_for_signal("paid")
        except asyncio.CancelledError:
            await work("release")
            raise

    run = timed.start(main)
    run.pause()
    run.signal("paid")
    run.cancel()
    view = run.wait(10)
    assert (view.status, work.calls, view.unread_signal_count) == ("CANCELLED", ["release"], 1)


async def escalates():
    try:
        await workflow.approval("manager", timeout=1)
    except TimeoutError:
        await asyncio.wait_for(workflow.approval("director"), DAY)


async def reminds():
    approval = asyncio.create_task(workflow.approval("manager"))
    while True:
        try:
            return await asyncio.wait_for(asyncio.shield(approval), HOUR)
        except TimeoutError:
            continue


async def waits_for_a_lock():
    @asynccontextmanager
    async def locked():
        while True:
            await asyncio.sleep(HOUR)
        yield

    async with locked():
        pass


@pytest.mark.parametrize("body", [escalates, reminds, waits_for_a_lock])
def test_a_wait_with_no_work_to_finish_does_not_hold_up_a_cancel(timed, body):
    run = timed.start(timed.app.workflow(body))
    timed.advance(60)
    run.cancel()
    timed.advance()
    assert run.view().status == "CANCELLED"


@pytest.mark.parametrize("how", ["assigned", "in place", "not JSON"])
def test_values_that_cannot_be_stored_raise_where_the_code_can_catch_it(timed, work, how):
    @timed.app.workflow
    async def main():
        workflow.values["parts"] = ["small"]
        try:
            if how == "in place":
                workflow.values["parts"].append("x" * 1_100_000)
            else:
                workflow.values["parts"] = "x" * 1_100_000 if how == "assigned" else object()
            await work("index")
        except InvalidRequest:
            await work("refund")
            raise

    view = timed.start(main).wait(10)
    assert view.error.code == ("VALIDATION_ERROR" if how == "not JSON" else "PAYLOAD_TOO_LARGE")
    assert "values['parts']" in view.error.message
    assert (work.calls, view.values) == (["refund"], {"parts": ["small"]})


def test_values_that_do_not_fit_beside_those_of_other_stages_stop_the_workflow_as_a_timeout_does(timed, work):
    @timed.handler
    def fill(ctx):
        ctx.values["theirs"] = "x" * 700_000

    @timed.app.workflow
    async def main():
        await fill()
        try:
            workflow.values["mine"] = "x" * 700_000
            await work("index")
        finally:
            await work("refund")

    assert (timed.start(main).wait(10).error.code, work.calls) == ("PAYLOAD_TOO_LARGE", ["refund"])


def test_a_workflow_that_reaches_the_limit_on_stages_compensates(timed, work, monkeypatch):
    monkeypatch.setattr("perdure._shared.limits.STAGES", 4)

    @timed.app.workflow
    async def main():
        try:
            while True:
                await work("poll")
        finally:
            await work("release")

    view = timed.start(main).wait(10)
    assert "over the limit of 4; a workflow that goes on for long" in view.error.message
    assert (view.status, work.calls) == ("FAILED", ["poll"] * 3 + ["release"])


async def backs_off():
    try:
        raise Failure("the partner is down")
    except Failure:
        while True:
            await asyncio.sleep(600)


@pytest.mark.parametrize("where", ["the function", "a task that is left over"])
def test_sleeps_in_an_except_block_hold_up_the_end_for_an_hour_at_most(timed, where):
    @timed.app.workflow
    async def main():
        await (
            backs_off()
            if where == "the function"
            else asyncio.wait([asyncio.create_task(backs_off())], timeout=0)
        )

    run = timed.start(main)
    if where == "the function":
        run.cancel()
        assert run.view().waiting_on.endswith(
            "in an except or finally block, so only a forced cancel stops it"
        )
    assert run.wait(10).ended_at == at(HOUR)


def test_an_async_generator_that_is_left_half_way_releases_what_it_holds(timed, work):
    async def pages():
        await work("open")
        try:
            yield 1
            yield 2
        finally:
            await work("close")

    @timed.app.workflow
    async def main():
        async for page in pages():
            return page

    assert (timed.start(main).result(10), work.calls) == (1, ["open", "close"])


def test_the_failed_compensation_of_a_child_that_the_code_cancelled_is_in_the_log(timed, work, holder):
    @timed.app.workflow
    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(holder(), 1)

    work.broken.add("release it")
    run = timed.start(main)
    run.result(10)
    assert "release it is broken" in run.logs(level="WARNING")[0].message


def test_a_rerun_after_a_bug_in_compensation_finishes_that_and_does_not_undo_the_cancel(timed, work):
    @timed.app.workflow
    async def main():
        try:
            await workflow.approval("review")
        except asyncio.CancelledError:
            assert not work.broken
            await work("refund")
            raise
        await work("ship")

    work.broken.add("the code")
    run = timed.start(main)
    run.cancel()
    assert statuses(run.wait(10))["main"] == "FAILED"

    work.broken.clear()
    run.rerun()
    assert (run.wait(10).status, work.calls) == ("CANCELLED", ["refund"])


def test_the_other_stages_of_a_rerun_that_is_waiting_do_nothing_meanwhile(timed, work, holder):
    pipeline = Pipeline("p").stage("quote", work, "quote").stage("hold", holder)
    run = timed.start(
        pipeline.sleep("nap", 30, depends_on=["quote"]).stage("pay", work, "pay", depends_on=["nap"])
    )
    run.rerun("quote")
    timed.advance(45)
    assert run.view().stages["nap"].waiting_on == "waiting for workflows to compensate, before the rerun"
    with pytest.raises(Conflict, match="already has a rerun"):
        run.skip("hold")

    timed.advance(HOUR)
    assert work.calls == ["quote", "hold it", "release it", "quote", "hold it", "pay"]


def test_the_condition_of_a_loop_is_not_taken_for_clean_up(timed, work):
    @timed.app.workflow
    async def main():
        while await workflow.call("unserved"):
            try:
                return await work("x")
            except Failure:
                pass

    run = timed.start(main)
    run.cancel()
    assert run.wait(10).status == "CANCELLED"


MISTAKES = {
    "a large value with NaN": lambda: workflow.values.update(rows=[*range(5000), float("nan")]),
    "too many patches": lambda: [workflow.patched(str(number)) for number in range(251)],
    "too large an input": lambda: workflow.continue_as_new("x" * 3_000_000),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_what_the_server_would_refuse_raises_in_the_code(timed, work, mistake):
    @timed.app.workflow
    async def main(text: str = ""):
        try:
            MISTAKES[mistake]()
            await work("ship")
        except InvalidRequest:
            await work("release")

    timed.start(main).result(10)
    assert work.calls == ["release"]


def test_a_task_that_waits_for_a_signal_as_it_is_stopped_still_runs_its_outer_clean_up(timed, work):
    async def hold():
        try:
            try:
                await asyncio.sleep(60)
            finally:
                await workflow.wait_for_signal("acknowledged")
        finally:
            await work("release")

    @timed.app.workflow
    async def main():
        asyncio.create_task(hold())
        await asyncio.sleep(1)

    assert (timed.start(main).wait(10).status, work.calls) == ("COMPLETED", ["release"])

"""Every accepted signal is read by code once, in order, or is listed as unread."""

import asyncio
from contextlib import suppress

import pytest

from perdure import workflow
from perdure.testing import replay
from tests.support.timed import HOUR, at


def unread(run):
    return [each.payload for each in run.view().unread_signals]


@pytest.mark.parametrize("behind", ["from its start", "later"])
def test_a_workflow_whose_worker_is_behind_gets_signals_in_order_across_names(timed, behind):
    @timed.app.workflow
    async def cart():
        items = []

        async def listen():
            while True:
                items.append(await workflow.wait_for_signal("add"))

        asyncio.create_task(listen())
        await workflow.wait_for_signal("checkout")
        return items

    run = timed.start(cart, delay=60 if behind == "from its start" else None)
    run.pause()
    for item in "abcde":
        run.signal("add", item)
    run.signal("checkout")
    run.signal("add", "late")
    run.resume()
    assert (run.result(10), unread(run)) == (list("abcde"), ["late"])


def test_a_parent_does_not_overtake_a_child_that_has_older_signals_to_read(timed):
    @timed.app.workflow
    async def listen():
        while True:
            item = await workflow.wait_for_signal("add")
            workflow.values["items"] = workflow.values.get("items", "") + item

    @timed.app.workflow
    async def cart():
        asyncio.create_task(listen())
        await workflow.wait_for_signal("checkout")

    run = timed.start(cart)
    run.pause()
    for item in "abcde":
        run.signal("add", item)
    run.signal("checkout")
    run.resume()
    assert (run.wait(10).values, unread(run)) == ({"items": "abcde"}, [])


def test_a_timer_does_not_overtake_signals_that_came_before_it(timed):
    @timed.app.workflow
    async def main():
        async with asyncio.timeout(HOUR):
            return [await workflow.wait_for_signal(name) for name in ("a", "b", "a")]

    run = timed.start(main)
    run.pause()
    for number, name in enumerate("aba"):
        run.signal(name, number)
    timed.advance(2 * HOUR)
    run.resume()
    assert run.result(10) == [0, 1, 2]


def test_a_signal_that_nothing_waits_for_holds_up_nothing(timed, work):
    @timed.app.workflow
    async def main():
        await workflow.wait_for_signal("go")
        return await asyncio.gather(*map(work, "abc"), asyncio.sleep(1), asyncio.sleep(1))

    run = timed.start(main)
    run.signal("other", "stray")
    run.signal("go")
    assert (run.result(10), unread(run)) == (["a", "b", "c", None, None], ["stray"])


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("sent_after", [0, 70])
def test_a_signal_whose_wait_was_in_a_child_that_lost_a_race_goes_to_the_next_wait(timed, depth, sent_after):
    @timed.app.workflow
    async def take(depth: int):
        return await (take(depth - 1) if depth > 1 else workflow.wait_for_signal("pay"))

    @timed.app.workflow
    async def main():
        for _ in range(3):
            try:
                async with asyncio.timeout(60):
                    return await take(depth)
            except TimeoutError:
                continue

    run = timed.start(main)
    run.pause()
    timed.advance(sent_after)
    assert run.signal("pay", "paid") == "DELIVERED"
    timed.advance(90)
    run.resume()
    assert (run.result(10), unread(run)) == ("paid", [])


def test_a_signal_that_a_cancelled_child_has_acted_on_is_not_read_again(timed, work):
    @timed.app.workflow
    async def serve():
        while True:
            await work(await workflow.wait_for_signal("job"))

    @timed.app.workflow
    async def main():
        for _ in range(2):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(serve(), 60)

    run = timed.start(main)
    run.signal("job", "one")
    run.result(10)
    assert (work.calls, unread(run)) == (["one"], [])


@pytest.mark.parametrize("leaves_it", ["cancelled", "alone"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_signal_in_a_task_that_no_code_looked_at_survives_continue_as_new(timed, leaves_it, wrapped):
    async def wait():
        return await workflow.wait_for_signal("cancel")

    @timed.app.workflow
    async def main(month: int):
        cancel = asyncio.create_task(wait() if wrapped else workflow.wait_for_signal("cancel"))
        await asyncio.wait([cancel], timeout=100)
        if cancel.done() or month == 3:
            return [month, cancel.done() and cancel.result()]
        await asyncio.sleep(10)
        if leaves_it == "cancelled":
            cancel.cancel()
        workflow.continue_as_new(month + 1)

    run = timed.start(main, 1)
    timed.advance(105)
    run.signal("cancel", "too dear")
    assert run.result(10) == [2, "too dear"]


def test_a_signal_that_code_has_only_seen_arrive_is_not_read_again(timed):
    @timed.app.workflow
    async def main(ticks: int):
        tick = asyncio.create_task(workflow.wait_for_signal("tick"))
        done, _ = await asyncio.wait([tick], timeout=60)
        tick.cancel()
        return workflow.continue_as_new(ticks + 1) if done else ticks

    run = timed.start(main, 0)
    run.signal("tick")
    assert run.result(10) == 1


def test_a_signal_of_a_gather_that_timed_out_goes_to_the_next_wait(timed):
    @timed.app.workflow
    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*map(workflow.wait_for_signal, "ab")), 60)
        return await workflow.wait_for_signal("a")

    run = timed.start(main)
    run.signal("a", 1)
    assert run.result(10) == 1


def test_a_signal_that_was_given_back_at_a_failure_is_read_once_after_the_rerun(timed, work):
    @timed.app.workflow
    async def main():
        paid = asyncio.create_task(workflow.wait_for_signal("paid"))
        await asyncio.sleep(60)
        await work("ship")
        return await paid

    work.broken_once.add("ship")
    run = timed.start(main)
    run.signal("paid", 5)
    assert (run.wait(10).status, unread(run)) == ("FAILED", [5])
    run.rerun()
    assert (run.result(10), unread(run)) == (5, [])


def test_a_signal_of_the_wrong_shape_is_set_aside_and_the_wait_goes_on(timed):
    @timed.app.workflow
    async def main():
        rating = await workflow.wait_for_signal("rating", int)
        await workflow.wait_for_signal("done")
        return rating

    run = timed.start(main, secrets={"token": "hunter2"})
    run.signal("rating", "hunter2")
    timed.restart(after=1)
    run = timed.client.get_run(run.id)
    assert run.view().waiting_on == "stage 'rating#2': waiting for signal 'rating'"

    run.signal("rating", 5)
    timed.restart(after=1)
    run = timed.client.get_run(run.id)
    run.signal("done")
    assert run.result(10) == 5
    [aside] = run.view().unread_signals
    assert (aside.payload, aside.reason[:40]) == ("[REDACTED]", "payload: Input should be a valid integer")
    replay(timed.app, run.history())


def test_a_signal_of_the_wrong_shape_does_not_lengthen_the_wait(timed):
    @timed.app.workflow
    async def main():
        await workflow.wait_for_signal("rating", int, timeout=HOUR)

    run = timed.start(main)
    timed.advance(600)
    run.signal("rating", "five")
    view = run.wait(10)
    assert (view.error.code, view.ended_at) == ("TIMEOUT", at(HOUR))


def test_a_signal_that_a_forced_cancel_keeps_from_the_code_is_listed_as_unread(timed):
    @timed.app.workflow
    async def main():
        return await workflow.wait_for_signal("s")

    run = timed.start(main)
    run.pause()
    run.signal("s", 1)
    run.cancel(force=True)
    assert (run.wait(10).status, unread(run)) == ("CANCELLED", [1])


def test_a_forced_cancel_lists_a_signal_as_unread_while_a_handler_is_still_at_work(timed):
    @timed.app.workflow
    async def main():
        await asyncio.gather(workflow.call("h"), workflow.wait_for_signal("s"))

    run = timed.start(main)
    timed.raw.lease()
    run.pause()
    run.signal("s", 1)
    run.cancel(force=True)
    assert (run.view().status, unread(run)) == ("CANCELLED", [1])


def test_a_rerun_keeps_signals_in_order_with_the_outcomes_that_followed_the_failure(timed, work):
    @timed.app.workflow
    async def main():
        items = []

        async def listen():
            while True:
                items.append(await workflow.wait_for_signal("add"))

        async def collect():
            listener = asyncio.create_task(listen())
            await asyncio.sleep(HOUR)
            listener.cancel()
            return list(items)

        collecting = asyncio.create_task(collect())
        try:
            await work("check")
        finally:
            collected = await collecting
        return collected

    work.broken.add("check")
    run = timed.start(main)
    for item in "abc":
        run.signal("add", item)
    assert run.wait(10).status == "FAILED"

    work.broken.clear()
    run.rerun()
    assert (run.result(10), unread(run)) == (list("abc"), [])


def test_a_timeout_does_not_let_a_later_signal_overtake_those_that_the_code_had_yet_to_read(timed, work):
    @timed.app.workflow(timeout=HOUR)
    async def cart():
        items = []

        async def listen():
            while True:
                items.append(await workflow.wait_for_signal("add"))

        listener = asyncio.create_task(listen())
        await workflow.wait_for_signal("checkout")
        listener.cancel()
        return await work("".join(items))

    run = timed.start(cart)
    run.pause()
    for item in "abc":
        run.signal("add", item)
    run.signal("checkout")
    timed.advance(HOUR)
    run.resume()
    assert run.wait(10).error.code == "TIMEOUT"

    run.rerun()
    assert (run.result(10), unread(run)) == ("abc", [])


@pytest.mark.slow
def test_a_deep_chain_of_children_with_a_signal_can_be_cancelled(timed):
    @timed.app.workflow
    async def nested(depth: int):
        await (nested(depth - 1) if depth else workflow.wait_for_signal("never"))

    run = timed.start(nested, 400)
    run.signal("other")
    run.cancel(force=True)
    assert run.view().status == "CANCELLED"


def test_a_signal_that_clean_up_has_acted_on_stays_read_when_the_result_is_discarded(timed, work):
    @timed.app.workflow
    async def slowly(name: str):
        await work(name)
        await asyncio.sleep(HOUR)

    @timed.app.workflow
    async def child():
        try:
            pass
        finally:
            await slowly(await workflow.wait_for_signal("s"))

    @timed.app.workflow
    async def main():
        await child()

    run = timed.start(main)
    run.signal("s", "used")
    timed.advance(60)
    run.cancel()
    assert (run.wait(10).status, work.calls, unread(run)) == ("CANCELLED", ["used"], [])


def test_a_signal_is_used_once_its_task_has_written_a_value_though_no_code_reads_that_tasks_result(timed):
    async def note():
        workflow.values["seen"] = await workflow.wait_for_signal("event")
        return "noted"

    @timed.app.workflow
    async def main():
        asyncio.create_task(note())
        await asyncio.sleep(10)

    run = timed.start(main)
    run.signal("event", 7)
    view = run.wait(10)
    assert (view.values, list(view.unread_signals)) == ({"seen": 7}, [])


def test_a_signal_is_used_once_its_task_has_deleted_a_value(timed):
    async def forget():
        del workflow.values[await workflow.wait_for_signal("forget")]
        return "forgotten"

    @timed.app.workflow
    async def main():
        workflow.values["draft"] = 1
        asyncio.create_task(forget())
        await asyncio.sleep(10)

    run = timed.start(main)
    run.signal("forget", "draft")
    view = run.wait(10)
    assert (view.values, list(view.unread_signals)) == ({}, [])


@pytest.mark.parametrize(("waits", "released"), [(10, True), (10**9, False)])
def test_a_task_that_waits_again_whenever_it_is_cancelled_cleans_up_or_is_reported(
    timed, work, waits, released
):
    async def stubborn():
        try:
            for _ in range(waits):
                with suppress(asyncio.CancelledError):
                    await workflow.wait_for_signal("never")
        finally:
            await work("release")

    @timed.app.workflow
    async def main():
        asyncio.create_task(stubborn())
        await asyncio.sleep(10)

    run = timed.start(main)
    run.result(10)
    was_reported = any("went on waiting" in line.message for line in run.logs())
    assert (work.calls, was_reported) == (["release"] * released, not released)


def test_a_task_that_is_abandoned_in_its_clean_up_is_reported(timed):
    async def stuck():
        try:
            await asyncio.sleep(HOUR)
        finally:
            await asyncio.Event().wait()

    @timed.app.workflow
    async def main():
        asyncio.create_task(stuck())
        await asyncio.sleep(10)

    run = timed.start(main)
    run.result(10)
    assert sum("went on waiting" in line.message for line in run.logs()) == 1


def test_a_wait_that_lost_a_race_passes_its_signal_on_although_its_task_tidies_up_a_value(timed):
    async def listen():
        workflow.values["is_waiting"] = True
        try:
            return await workflow.wait_for_signal("event")
        finally:
            workflow.values["is_waiting"] = False

    @timed.app.workflow
    async def main():
        listener = asyncio.create_task(listen())
        await asyncio.sleep(10)
        listener.cancel()
        return await workflow.wait_for_signal("event", timeout=60)

    run = timed.start(main)
    run.signal("event", 7)
    assert run.result(10) == 7

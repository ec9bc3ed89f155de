"""Each intended effect has one idempotency key, and no two effects share one."""

import asyncio
import shutil

import pytest

from perdure import App, Context, Failure, Retry, workflow
from perdure.testing import Environment, replay

QUICKLY = Retry(interval=1, jitter=False)


def test_a_child_that_is_retried_keeps_its_key_while_a_sibling_calls_the_same_handler(timed, work):
    @timed.app.workflow(retry=Retry(interval=60))
    async def pay(order: tuple[str, int]):
        await asyncio.sleep(order[1])
        return await work(order[0])

    @timed.app.workflow
    async def main():
        return await asyncio.gather(pay(("ada", 0)), pay(("bob", 10)))

    work.broken_once.add("ada")
    assert timed.start(main).result(10) == ["ada", "bob"]
    assert (work.calls, work.effects()) == (["ada", "bob", "ada"], ["ada", "bob"])


def test_a_childs_continuation_changes_no_key_of_its_parent(timed, work):
    @timed.app.workflow
    async def ticker(left: int):
        await work(f"tick {left}")
        if left:
            workflow.continue_as_new(left - 1)

    @timed.app.workflow
    async def main():
        await ticker(1)
        return await work("pay")

    work.broken_once.add("pay")
    run = timed.start(main)
    run.rerun("main")
    assert run.result(10) == "pay"
    assert work.effects() == ["tick 1", "tick 0", "pay", "tick 1", "tick 0"]


@pytest.mark.parametrize("has_finished", [False, True])
@pytest.mark.parametrize("last_input", [None, "last", "x" * 100_000], ids=["none", "small", "large"])
def test_a_child_that_a_rerun_asks_for_again_begins_at_its_latest_continuation(
    timed, work, has_finished, last_input
):
    bugs = ["a bug"]

    @timed.app.workflow
    async def ticker(text: str | None = None):
        await work(f"tick {(text or '')[:5]}")
        if text == "first":
            workflow.continue_as_new(last_input)
        await asyncio.sleep(0 if has_finished else 60)
        return text

    @timed.app.workflow
    async def main():
        async def check():
            if bugs:
                raise RuntimeError(bugs[0])

        checking = asyncio.create_task(check())
        ticking = asyncio.ensure_future(ticker("first"))
        await asyncio.sleep(10)
        await checking
        return await ticking

    run = timed.start(main)
    timed.advance(20)
    assert run.view().status == "FAILED"
    bugs.clear()
    run.rerun()
    timed.advance(100)
    assert run.result(10) == last_input
    assert work.calls == ["tick first", f"tick {(last_input or '')[:5]}"]
    replay(timed.app, run.history())


@pytest.mark.parametrize("force", [False, True])
def test_starting_afresh_repeats_what_a_retry_had_kept_and_not_yet_asked_for_again(timed, work, force):
    @timed.app.workflow
    async def ticker(left: int):
        await work(f"tick {left}")
        if left:
            workflow.continue_as_new(left - 1)

    @timed.app.workflow(retry=Retry(1, interval=100, jitter=False))
    async def main():
        flaky = asyncio.create_task(work("flaky"))
        await asyncio.sleep(1)
        await ticker(1)
        await flaky

    work.broken_once.add("flaky")
    run = timed.start(main)
    timed.advance(5)
    run.pause()
    timed.advance(200)
    run.rerun("main", force=force)
    run.resume()
    assert run.wait(10).status == "COMPLETED"
    assert [each for each in work.effects() if each != "flaky"] == ["tick 1", "tick 0"] * 2


@pytest.mark.parametrize("in_children", [False, True])
def test_a_restore_gives_each_step_the_same_key_in_whatever_order_things_happen(tmp_path, in_children):
    app, keys = App(), []

    @app.handler
    def charge(who: str, ctx: Context):
        keys.append((who, ctx.idempotency_key))

    @app.workflow
    async def pay(who: str):
        await workflow.wait_for_signal(who)
        await charge(who)

    @app.workflow
    async def main():
        await asyncio.gather(*map(pay if in_children else pay.fn, ["ada", "bob"]))

    (tmp_path / "live").mkdir()
    with Environment(app, db=f"sqlite:///{tmp_path}/live/p.db") as env:
        run_id = env.client.start(main).id
        env.advance()
    shutil.copytree(tmp_path / "live", tmp_path / "restored")

    for folder, order in (("live", ["ada", "bob"]), ("restored", ["bob", "ada"])):
        with Environment(app, db=f"sqlite:///{tmp_path}/{folder}/p.db") as env:
            for who in order:
                env.client.get_run(run_id).signal(who)
                env.advance()
    assert (len(keys), len(set(keys)), len({key for _, key in keys})) == (4, 2, 2)


def test_a_step_that_never_completed_keeps_its_key_though_tasks_trade_their_work(timed, work):
    @timed.app.workflow
    async def main():
        queue = ["ada", "bob"]

        async def pay_next(signal):
            await workflow.wait_for_signal(signal)
            await work(queue.pop(0))

        first = await workflow.wait_for_signal("first", str)
        await asyncio.gather(pay_next(first), pay_next("y" if first == "x" else "x"))

    work.broken_once.add("ada")
    run = timed.start(main)
    for name, payload in (("first", "x"), ("x", None)):
        run.signal(name, payload)
    assert run.wait(10).status == "FAILED"

    run.rerun("first", force=True)
    # The rerun made the signal "x" unread again, so this time the second task goes first.
    for name, payload in (("first", "y"), ("y", None)):
        run.signal(name, payload)
    run.result(10)
    # The last two calls are made at the same time, so either may come first.
    assert (sorted(work.calls), work.effects()) == (["ada", "ada", "bob"], ["ada", "bob"])


def test_a_step_that_never_completed_keeps_its_key_though_its_input_changes(timed):
    keys = []

    @timed.handler
    def charge(reference: str, ctx: Context):
        keys.append(ctx.idempotency_key)
        raise ConnectionError

    @timed.app.workflow
    async def main():
        await charge(str(workflow.uuid()))

    run = timed.start(main)
    run.rerun("main")
    run.wait(10)
    assert keys == [keys[0]] * 2


def test_a_retry_goes_on_from_a_bug_and_pays_once(timed, work):
    @timed.app.workflow(retry=QUICKLY)
    async def main():
        return (await work("pay")).id

    view = timed.start(main).wait(10)
    assert (view.error.code, view.stages["main"].retry_count) == ("UNHANDLED_EXCEPTION", 3)
    assert (work.calls, view.stages["do"].status) == (["pay"], "COMPLETED")


def test_a_retry_starts_afresh_once_the_code_has_compensated(timed, work):
    @timed.app.workflow(retry=QUICKLY)
    async def main():
        await work("reserve")
        try:
            return await work("ship")
        except Failure:
            await work("release")
            raise

    work.broken_once.add("ship")
    run = timed.start(main)
    assert (run.result(10), work.effects()) == ("ship", ["reserve", "ship", "release", "reserve"])
    assert (
        "starts afresh and repeats the finished steps, since the code ran step 'do#3'"
        in run.logs()[0].message
    )


def test_a_step_that_undoes_nothing_does_not_make_a_retry_start_afresh(timed, work):
    @timed.app.workflow(retry=Retry(max_retries=1))
    async def main():
        await work("charge")
        try:
            await work("ship")
        except Failure:
            await work.options(compensates=False)("alert")
            raise

    work.broken.add("ship")
    timed.start(main).wait(10)
    assert work.effects() == ["charge", "ship", "alert", "alert"]


def test_a_retry_starts_afresh_when_the_code_compensated_outside_an_except_block(timed, work):
    @timed.app.workflow(retry=QUICKLY)
    async def main():
        _, shipped = await asyncio.gather(work("reserve"), work("ship"), return_exceptions=True)
        if isinstance(shipped, Failure):
            await work("release")
            raise shipped

    work.broken_once.add("ship")
    timed.start(main).result(10)
    assert sorted(work.effects()) == ["release", "reserve", "reserve", "ship"]


@pytest.mark.parametrize("by", ["retry", "rerun"])
def test_work_that_went_on_beside_a_failure_is_no_compensation_and_is_not_repeated(timed, work, by):
    @timed.app.workflow
    async def notify():
        await work("child")

    @timed.app.workflow(retry=QUICKLY if by == "retry" else None)
    async def main():
        async def later():
            await asyncio.sleep(60)
            await notify()
            await workflow.start(work, "started")
            return await work("bob")

        results = await asyncio.gather(work("ada"), later(), return_exceptions=True)
        if isinstance(results[0], Failure):
            raise results[0]
        return results

    work.broken_once.add("ada")
    run = timed.start(main)
    if by == "rerun":
        assert run.wait(10).status == "FAILED"
        run.rerun()
    assert run.result(10) == ["ada", "bob"]
    timed.advance()
    assert sorted(work.calls) == ["ada", "ada", "bob", "child", "started"]


def test_work_that_the_code_did_before_it_took_a_tasks_failure_is_not_repeated(timed, work):
    @timed.app.workflow(retry=QUICKLY)
    async def main():
        early = asyncio.create_task(work("ada"))
        await asyncio.sleep(60)
        await work("bob")
        await early

    work.broken_once.add("ada")
    timed.start(main).result(10)
    assert work.calls == ["ada", "bob", "ada"]


@pytest.mark.parametrize("compensates", [False, True])
def test_a_child_that_a_retry_cut_short_goes_on_unless_it_compensated(timed, work, compensates):
    @timed.app.workflow
    async def child():
        await work("hold")
        try:
            await asyncio.sleep(600)
        except asyncio.CancelledError:
            if compensates:
                await work("release")
            raise

    async def flaky():
        await asyncio.sleep(60)
        await work("flaky")

    @timed.app.workflow(retry=QUICKLY)
    async def main():
        await asyncio.gather(child(), flaky())

    work.broken_once.add("flaky")
    timed.start(main).result(10)
    assert work.effects() == ["hold", "flaky", *(["release", "hold"] if compensates else [])]


def test_the_keys_of_removed_steps_survive_a_restart(timed, work):
    @timed.app.workflow
    async def main():
        await work("first")
        await workflow.wait_for_signal("go")
        await work("pay")

    work.broken_once.add("pay")
    run = timed.start(main)
    run.signal("go")
    run.wait(10)
    run.rerun("go", force=True)
    timed.restart(after=1)

    run = timed.client.get_run(run.id)
    run.signal("go")
    run.result(10)
    assert (work.calls, work.effects()) == (["first", "pay", "pay"], ["first", "pay"])


def test_a_compensation_does_not_take_the_key_of_a_step_that_the_code_did_not_reach(timed, work):
    @timed.app.workflow(retry=Retry(max_retries=1, interval=60))
    async def main():
        try:
            await work(last := "debit")
            await work(last := "credit")
        except Failure:
            await work(f"undo from {last}")
            raise

    work.broken.add("credit")
    run = timed.start(main)
    work.broken.add("debit")
    assert run.wait(10).status == "FAILED"
    assert work.effects() == ["debit", "credit", "undo from credit", "debit", "undo from debit"]


@pytest.mark.parametrize("then", ["a bug", "an error of its own"])
def test_a_bug_after_a_fallback_is_not_taken_for_the_failure_that_led_to_it(timed, work, then):
    @timed.app.workflow(retry=Retry(max_retries=1))
    async def main():
        await work("first")
        try:
            await work("broken")
        except Failure:
            receipt = await work("second")
            if then == "a bug":
                return receipt.id
            raise ValueError("undone")  # noqa: B904

    work.broken.add("broken")
    timed.start(main).wait(10)
    assert work.calls == ["first", "broken", "second"] * (1 if then == "a bug" else 2)


def test_shielded_work_that_ends_in_its_usual_way_is_no_compensation(timed, work):
    async def deliver():
        try:
            await asyncio.sleep(120)
        finally:
            await work("tidy up")

    @timed.app.workflow(timeout=60)
    async def main():
        await work("charge")
        await asyncio.shield(deliver())

    run = timed.start(main)
    assert run.wait(10).error.code == "TIMEOUT"

    run.rerun()
    run.result(10)
    assert work.calls == ["charge", "tidy up"]

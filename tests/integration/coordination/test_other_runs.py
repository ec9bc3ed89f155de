"""Workflow code reaches other runs through steps, each of which takes effect exactly once."""

import asyncio

import pytest

from perdure import (
    Conflict,
    Context,
    Debounce,
    Failure,
    InvalidRequest,
    NotFound,
    Pipeline,
    Policy,
    Rate,
    Retry,
    RunCancelled,
    RunFailed,
    workflow,
)
from perdure.testing import replay


@pytest.fixture
def counter(timed):
    @timed.app.workflow
    async def counter():
        total = 0
        while (message := await workflow.receive({"add": int, "stop": None})).name == "add":
            total += message.payload
            await asyncio.sleep(10)
            message.reply(total)
        return total

    return counter


def test_a_workflow_signals_calls_and_awaits_another_run(timed, counter):
    @timed.app.workflow
    async def boss():
        other = workflow.get_run(await workflow.start(counter))
        sent = await other.signal("add", 1)
        total = await other.call("add", 2, returns=int)
        result = asyncio.create_task(other.result(returns=int))
        await other.signal("stop")
        return [sent, total, await result, await other.result()]

    run = timed.start(boss)
    assert "to answer call 'add'" in run.view().waiting_on
    assert run.result(10)[1:] == [3, 3, 3]
    replay(timed.app, run.history())


def test_requests_that_are_made_together_arrive_in_order(timed):
    @timed.app.workflow
    async def reader():
        return [await workflow.wait_for_signal("n") for _ in range(50)]

    @timed.app.workflow
    async def sender(id: str):
        await asyncio.gather(*(workflow.get_run(id).signal("n", number) for number in range(50)))

    target = timed.start(reader)
    timed.start(sender, target.id)
    assert target.result(10) == list(range(50))


def test_the_errors_are_failures_and_also_what_a_client_would_get(timed, job, counter):
    @timed.app.workflow
    async def probe(ids: list[str]):
        failed, cancelled, open_run = map(workflow.get_run, ids)
        seen = []
        for kind, make_step in (
            (RunFailed, failed.result),
            (RunCancelled, cancelled.result),
            (Conflict, lambda: failed.signal("late")),
            (Conflict, failed.cancel),
            (NotFound, workflow.get_run("nope").result),
            (InvalidRequest, lambda: open_run.call("add", "many")),
            (TimeoutError, lambda: open_run.result(timeout=5)),
            (Conflict, workflow.get_run(workflow.run_id).result),
        ):
            try:
                await make_step()
            except kind as error:
                seen.append([isinstance(error, Failure), getattr(error, "run_id", None)])
        return seen

    failed, cancelled, open_run = timed.start(job, "a"), timed.start(job, "b"), timed.start(counter)
    run = timed.start(probe, [failed.id, cancelled.id, open_run.id])
    cancelled.cancel()
    failed.signal("go", "fail")
    assert run.result(10) == [
        [True, failed.id],
        [True, cancelled.id],
        *[[True, None]] * 4,
        [False, None],
        [True, None],
    ]
    assert not open_run.view().is_terminal


def test_a_workflow_cancels_another_run_or_its_own(timed, job):
    @timed.app.workflow
    async def stopper(id: str):
        await workflow.get_run(id).cancel()
        await workflow.get_run(workflow.run_id).cancel()
        return "unreachable"

    target = timed.start(job, "a")
    assert [run.wait(10).status for run in (timed.start(stopper, target.id), target)] == ["CANCELLED"] * 2


def test_a_retry_repeats_no_request_even_one_that_was_still_waiting(timed, counter, events):
    @timed.handler
    def flaky():
        events.append("tried")
        assert len(events) > 1

    @timed.app.workflow(retry=Retry(1, interval=1))
    async def boss(id: str):
        other = workflow.get_run(id)
        await other.signal("add", 1)
        total, _ = await asyncio.gather(other.call("add", 2), flaky())
        return total

    target = timed.start(counter)
    assert timed.start(boss, target.id).result(10) == 3
    target.signal("stop")
    assert (target.result(10), events) == (3, ["tried"] * 2)


def test_a_rerun_sends_a_refused_call_anew(timed):
    @timed.app.workflow
    async def moody():
        (await workflow.receive("ask")).refuse(Failure("not now"))
        (await workflow.receive("ask")).reply("now")

    @timed.app.workflow
    async def asker(id: str):
        return await workflow.get_run(id).call("ask")

    run = timed.start(asker, timed.start(moody).id)
    assert run.view().error.message == "not now"
    run.rerun()
    assert run.result(10) == "now"


def test_more_runs_than_one_transaction_can_wake_await_one_result_across_a_restart(timed):
    @timed.app.workflow
    async def waiter(id: str):
        return sum(await asyncio.gather(*(workflow.get_run(id).result() for _ in range(600))))

    target = timed.start(Pipeline("p").wait_for_signal("go"))
    ids = [timed.start(waiter, target.id).id for _ in range(2)]
    timed.restart(after=1)
    timed.client.get_run(target.id).signal("go", 2)
    assert [timed.client.get_run(id).result(30) for id in ids] == [1200, 1200]


def test_workflow_start_takes_every_option(timed, job):
    @timed.handler
    def read(batch: list[int], ctx: Context):
        return [batch, dict(ctx.values)]

    @timed.app.workflow
    async def starter():
        first = await workflow.start(job, "a", key="k", idempotency_key="once", priority=3)
        same = [
            await workflow.start(job, "a", key="k", idempotency_key="once", priority=3),
            await workflow.start(job, "b", key="k", signal=("go", None)),
        ]
        try:
            await workflow.start(job, "c", key="k")
        except Conflict as error:
            same.append(first if first in error.message else error.message)
        options = {
            "key": "k",
            "debounce": Debounce(5, keep="all"),
            "values": {"v": 1},
            "secrets": {"s": "hush-hush"},
        }
        windows = {await workflow.start(read, number, **options) for number in range(3)}
        return [same == [first] * 3, [await workflow.get_run(id).result() for id in windows]]

    timed.client.policies.put(Policy("slow", handler="note", rate=Rate(1, per=1)))
    run = timed.start(starter, labels={"tenant": "t"})
    assert run.result(10) == [True, [[[0, 1, 2], {"v": 1, "s": "hush-hush"}]]]
    assert "hush-hush" not in repr(run.view())
    assert len(timed.client.runs(labels={"tenant": "t"})) == 3


def test_a_workflow_makes_a_keyed_start_that_is_too_large_for_one_transaction(timed):
    @timed.app.workflow
    async def measure(text: str):
        return (
            len(text)
            + await workflow.wait_for_signal("more", int)
            + await workflow.wait_for_signal("more", int)
        )

    @timed.app.workflow
    async def starter():
        ids = {
            await workflow.start(measure, "x" * 1_000_000, key="k", signal=("more", each)) for each in (1, 2)
        }
        return [await workflow.get_run(id).result() for id in ids]

    assert timed.start(starter).result(30) == [1_000_003]


def test_secrets_stay_masked_in_the_run_that_gets_them(timed):
    @timed.app.workflow
    async def vault():
        message = await workflow.receive("swap", str)
        message.reply(workflow.values["mine"])
        return message.payload

    @timed.app.workflow
    async def visitor(id: str):
        return await workflow.get_run(id).call("swap", workflow.values["mine"])

    def many(word):
        return {"mine": f"{word}-secret"} | {f"s{number}": f"{word}-{number}-secret" for number in range(20)}

    target = timed.start(vault, secrets=many("vault"))
    run = timed.start(visitor, target.id, secrets=many("visitor"))
    assert (run.result(10), target.result(10)) == ("vault-secret", "visitor-secret")
    assert "-secret" not in repr(run.view()) + repr(target.view())
    target.delete()
    timed.advance()
    assert "-secret" not in repr(run.view())


def test_labels_change_for_lists_but_not_for_policies(timed):
    @timed.app.workflow
    async def order():
        if "draft" not in workflow.labels:
            return dict(workflow.labels)
        workflow.labels["tenant"] = "b"
        del workflow.labels["draft"]
        await workflow.wait_for_signal("go")
        workflow.labels["state"] = "paid"
        return workflow.continue_as_new()

    def found(**labels):
        return [each.id for each in timed.client.runs(labels=labels)]

    timed.client.policies.put(Policy("one", open_runs=1, per_label="tenant"))
    run = timed.start(order, labels={"tenant": "a", "draft": "yes"})
    assert (found(tenant="b"), found(tenant="a"), found(draft="yes")) == ([run.id], [], [])
    second = timed.start(order, labels={"tenant": "a"})
    assert second.view().is_waiting_for_turn

    timed.restart(after=1)
    run = timed.client.get_run(run.id)
    run.signal("go")
    assert run.result(10) == run.view().labels == {"state": "paid", "tenant": "b"}
    assert (found(state="paid"), timed.client.get_run(second.id).result(10)) == ([run.id], {"tenant": "a"})
    run.delete()
    assert found(tenant="b") == []


def test_a_bad_label_is_refused_at_its_line(timed):
    @timed.app.workflow
    async def order():
        try:
            workflow.labels["count"] = 3
        except InvalidRequest as error:
            return str(error)

    assert timed.start(order).result(10) == "labels['count'] must be a string, not int"

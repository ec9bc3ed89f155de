"""A tool whose effect may have happened is never called again under another key, or beyond its `retries`."""

import asyncio
from pathlib import Path

import pytest
from pydantic_ai import Agent, ModelRetry, RunContext, UnexpectedModelBehavior

import perdure
from perdure import App, Context, Failure, InvalidRequest, Retry, Worker
from perdure._util.background import in_background
from perdure.testing import replay
from tests.support.cluster import stage_when
from tests.support.provider import Call

FIRST_RULES = Path(__file__).with_name("first_rules_history.json")


@pytest.mark.parametrize("kind", ["own", "handler", "agent"])
def test_an_unexpected_exception_fails_the_run_and_a_rerun_keeps_the_key(cluster, provider, kind):
    agent, keys = Agent(provider.model, name="desk", deps_type=Context), []
    retry = Retry(1, interval=0.01)

    def charge(ctx: Context) -> str:
        keys.append(ctx.idempotency_key)
        if len(keys) <= 2:
            raise RuntimeError("the reply was lost")
        return "paid"

    provider.script = [Call("pay"), "done"]
    if kind == "handler":
        desk = cluster.app.agent(agent, tools=[cluster.handler(name="pay", retry=retry)(charge)])
    else:

        @agent.tool
        def pay(ctx: RunContext[Context]) -> str:
            return charge(ctx.deps)

        desk = cluster.app.agent(agent, tool_retry=retry)
    if kind == "agent":
        desk = cluster.app.agent(Agent(provider.model, name="lead"), tools=[desk])
        provider.script = [Call("desk", {"input": "pay"}), Call("pay"), "paid", "done"]

    run = cluster.start(desk, "pay once")
    assert (run.wait(60).error.message, len(keys)) == ("RuntimeError: the reply was lost", 2)

    run.rerun()
    assert (run.result(60), provider.told(), len(keys), len(set(keys))) == ("done", ["paid"], 3, 1)
    assert len(provider.requests) == len(provider.script)


@pytest.mark.parametrize("kind", ["own", "handler", "workflow"])
def test_an_invalid_request_after_a_tools_effect_fails_the_run(cluster, provider, kind):
    agent, payments = Agent(provider.model, name="desk"), []

    def pay() -> str:
        payments.append(1)
        raise InvalidRequest("the receipt has no address")

    charge = cluster.handler(name="charge")(lambda: payments.append(1))

    @cluster.handler
    def mail(address: str): ...

    async def pay_and_mail():
        await charge()
        await perdure.workflow.call("mail", 5)

    tools = []
    if kind == "own":
        agent.tool_plain(pay)
    else:
        tools = [
            cluster.handler(pay) if kind == "handler" else cluster.app.workflow(name="pay")(pay_and_mail)
        ]
    provider.script = [Call("pay"), Call("pay"), "done"]

    run = cluster.start(cluster.app.agent(agent, tools=tools), "pay once")
    assert (run.wait(60).error.code, payments) == ("VALIDATION_ERROR", [1])


def test_the_timeout_of_an_approval_inside_a_tool_fails_the_run(cluster, provider):
    payments = []
    charge = cluster.handler(name="charge")(lambda: payments.append(1))

    @cluster.app.workflow
    async def pay():
        await charge()
        await perdure.workflow.approval("ship", timeout=0.01)

    provider.script = [Call("pay"), Call("pay"), "done"]
    run = cluster.start(cluster.app.agent(Agent(provider.model, name="desk"), tools=[pay]), "pay once")
    assert (run.wait(60).error.code, payments) == ("TIMEOUT", [1])


def desk_with_three_tools(cluster, provider, calls):
    """An agent whose model calls three tools at once: `note` finishes, `wipe` waits for approval, and `pay` fails
    once after the other two have begun.
    """
    agent = Agent(provider.model, name="desk", deps_type=Context)
    agent.tool_plain(name="note")(lambda: calls.append("note") or "noted")
    agent.tool_plain(name="wipe", requires_approval=True)(lambda: calls.append("wipe") or "wiped")

    @agent.tool
    def pay(ctx: RunContext[Context]) -> str:
        if "pay" in calls:
            return "paid"
        run = cluster.client.get_run(ctx.deps.run_id)
        stage_when(run, "note", "COMPLETED")
        stage_when(run, "wipe", "WAITING_FOR_APPROVAL")
        calls.append("pay")
        raise TimeoutError

    provider.script = [[Call("note"), Call("wipe"), Call("pay")], "done"]
    return cluster.app.agent(agent)


def test_a_rerun_repeats_only_the_unfinished_calls_of_the_turn(cluster, provider):
    run = cluster.start(desk_with_three_tools(cluster, provider, calls := []), "go")
    assert run.wait(60).error.code == "TIMEOUT"

    run.rerun()
    stage_when(run, "wipe", "WAITING_FOR_APPROVAL")
    run.approve("wipe")
    assert (run.result(60), provider.told()) == ("done", ["noted", "wiped", "paid"])
    assert calls == ["note", "pay", "wipe"]


def test_a_workflow_that_catches_the_failure_leaves_no_call_open_and_tells_of_the_finished(cluster, provider):
    desk = desk_with_three_tools(cluster, provider, [])

    @cluster.app.workflow
    async def patient() -> str:
        talk = desk.conversation()
        try:
            return await talk.say("go")
        except Failure:
            await perdure.workflow.wait_for_signal("again")
            return await talk.say("what happened?")

    run = cluster.start(patient)
    stage_when(run, "wipe", "CANCELLED")
    run.signal("again")
    assert run.result(60) == "done"
    said = [each["content"] for each in provider.requests[-1]["messages"] if each["role"] == "tool"]
    assert [said[0], *("Interrupted" in each for each in said[1:])] == ["noted", True, True]


@pytest.mark.parametrize(
    "turns",
    [
        [["no"], ["other"], ["no"], ["other"], ["no"], ["other"], ["no"]],
        [["no"], ["no"], ["yes"], ["no"], ["no"], ["yes"]],
        [["no", "no", "no"], ["no", "yes"], ["no"], ["no"]],
        [["invalid"], ["other"], ["invalid"], ["no"], ["no"]],
    ],
    ids=["between other tools", "success restores them", "one a turn", "invalid arguments"],
)
def test_a_tools_retries_hold_as_in_the_plain_agent(cluster, provider, turns):
    agent, seen = Agent(provider.model, name="desk"), []
    agent.tool_plain(name="other")(lambda: "fine")

    @agent.tool(retries=2)
    def pay(ctx: RunContext[None], works: bool) -> str:
        seen.append(ctx.retry)
        if not works:
            raise ModelRetry("declined")
        return "paid"

    script = [
        [Call("other") if word == "other" else Call("pay", {"works": word}) for word in turn]
        for turn in turns
    ]
    provider.script = [*script, "done"]
    try:
        expected = asyncio.run(agent.run("go")).output
    except UnexpectedModelBehavior:
        expected = "MODEL_MISBEHAVED"
    plain = seen.copy()
    seen.clear()
    provider.requests.clear()

    run = cluster.start(cluster.app.agent(agent), "go")
    error = run.wait(60).error
    assert (error.code if error else run.result(), seen) == (expected, plain)


def test_a_history_under_the_first_rules_replays_with_its_failures_told_to_the_model():
    app = App()
    app.agent(Agent("test", name="desk"))
    replay(app, FIRST_RULES)


def test_a_run_that_began_under_the_first_rules_finishes_under_them(cluster, provider, monkeypatch):
    agent, errors = Agent(provider.model, name="desk"), [ModelRetry("no"), ModelRetry("no"), TimeoutError()]

    @agent.tool_plain(requires_approval=True)
    def begin() -> None: ...

    @agent.tool_plain
    def pay() -> None:
        raise errors.pop(0)

    provider.script = [Call("begin"), Call("pay"), Call("pay"), Call("pay"), "done"]
    with monkeypatch.context() as patch:
        patch.setattr("perdure._shared.limits.WORKFLOW_RULES", 1)
        (first := App()).agent(agent)
    with in_background("worker", Worker(first, cluster.address)):
        run = cluster.start("desk", "go")
        stage_when(run, "begin", "WAITING_FOR_APPROVAL")

    cluster.app.agent(agent)
    cluster.serve()
    run.approve("begin")
    assert (run.result(60), errors) == ("done", [])


def test_an_approval_that_times_out_goes_back_to_the_model(timed, provider):
    agent = Agent(provider.model, name="desk")
    agent.tool_plain(name="wipe", requires_approval=True)(lambda: pytest.fail("it was not approved"))
    provider.script = [Call("wipe"), "done"]

    run = timed.start(timed.app.agent(agent, approval_timeout=3600), "go")
    timed.advance(3600)
    assert (run.result(60), "TIMEOUT" in provider.told()[0]) == ("done", True)

import json
import math
import threading
from datetime import date
from decimal import Decimal

import pytest
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    ModelRetry,
    RunContext,
    ToolDefinition,
    ToolFailed,
    ToolReturn,
    ToolReturnPart,
)

from perdure import App, Context, Failure, InvalidRequest, Retry
from tests.support.cluster import stage_when, statuses
from tests.support.provider import Call


class Refund(BaseModel):
    order: str
    cents: int


def test_each_model_call_and_tool_call_is_a_stage_and_the_answer_is_typed(cluster, provider):
    agent = Agent(
        provider.model, name="desk", output_type=Refund, deps_type=Context, system_prompt="Be fair."
    )
    agent.instructions(lambda ctx: f"The shop is {ctx.deps.values['shop']}.")

    @agent.tool
    def price(ctx: RunContext[Context], order: str) -> int:
        assert ctx.deps.stage == "price"
        return 1999

    provider.script = [Call("price", {"order": "42"}), Call("final_result", {"order": "42", "cents": 1999})]
    run = cluster.start(cluster.app.agent(agent), "Refund 42", values={"shop": "eu"})

    assert run.result(60) == Refund(order="42", cents=1999)
    assert list(run.view().stages) == ["desk", "model", "price", "model#2", "final_result"]
    assert len(provider.requests) == 2
    said = [(each["role"], each["content"]) for each in provider.requests[1]["messages"]]
    assert said == [
        ("system", "Be fair."),
        ("system", "The shop is eu."),
        ("user", "Refund 42"),
        ("assistant", None),
        ("tool", "1999"),
    ]


def test_handlers_of_any_language_and_the_agents_own_tools_run_side_by_side(cluster, provider):
    agent, both = Agent(provider.model, name="desk"), threading.Barrier(3, timeout=60)

    @agent.tool_plain
    def own() -> ToolReturn:
        both.wait()
        return ToolReturn("mine", content="and a note")

    @cluster.handler
    def double(numbers: list[int]) -> list[int]:
        """Doubles each."""
        both.wait()
        return [2 * number for number in numbers]

    foreign = ToolDefinition(name="foreign", parameters_json_schema={"type": "object"})
    provider.script = [[Call("own"), Call("double", {"input": [1, 2]}), Call("foreign", {"n": 1})], "done"]
    run = cluster.start(cluster.app.agent(agent, tools=[double, foreign]), "go")

    task = cluster.raw.lease("foreign")
    both.wait()
    cluster.raw.succeed(task, {"from": json.loads(task.input_json)})

    assert run.result(60) == "done"
    assert provider.told() == ["mine", "[2,4]", '{"from":{"n":1}}', "and a note"]
    offered = {each["function"]["name"]: each["function"] for each in provider.requests[0]["tools"]}
    assert offered["double"]["description"] == "Doubles each."
    assert offered["double"]["parameters"]["properties"]["input"]["type"] == "array"


def test_an_agent_can_be_the_tool_of_another(cluster, provider):
    expert = cluster.app.agent(Agent(provider.model, name="expert", description="Knows things."))
    lead = cluster.app.agent(Agent(provider.model, name="lead"), tools=[expert])
    provider.script = [Call("expert", {"input": "why?"}), "because", "the expert says: because"]

    assert cluster.start(lead, "ask").result(60) == "the expert says: because"
    assert provider.requests[1]["messages"] == [{"role": "user", "content": "why?"}]
    assert provider.told() == ["because"]


@pytest.mark.parametrize("kind", ["own", "handler"])
def test_a_tool_waits_for_approval_of_its_exact_arguments_and_a_rejection_goes_to_the_model(
    cluster, provider, kind
):
    agent, paid = Agent(provider.model, name="desk"), []

    def refund(wanted: Refund) -> str:
        paid.append(wanted.cents)
        return "sent"

    if kind == "own":
        agent.tool_plain(requires_approval=True)(refund)
        desk = cluster.app.agent(agent)
    else:
        desk = cluster.app.agent(agent, tools=[cluster.handler(refund)], approve=["refund"])

    ambiguous = '{"order": "42", "cents": 1, "cents": 900}'
    provider.script = [Call("refund", ambiguous), Call("refund", {"order": "42", "cents": 500}), "done"]
    run = cluster.start(desk, "refund me")

    asked = stage_when(run, "refund", "WAITING_FOR_APPROVAL")
    assert asked.approval_message == 'Call refund with {"order": "42", "cents": 900}'
    run.reject("refund", "at most 5 euros")
    stage_when(run, "refund#2", "WAITING_FOR_APPROVAL")
    assert (paid, "at most 5 euros" in provider.told()[0]) == ([], True)

    run.approve("refund#2")
    assert (run.result(60), paid, provider.told(), len(provider.requests)) == ("done", [500], ["sent"], 3)


def test_a_tool_may_ask_for_approval_by_its_arguments_and_long_ones_are_never_shown_in_part(
    cluster, provider
):
    agent = Agent(provider.model, name="desk")

    @agent.tool
    def post(ctx: RunContext[None], text: str) -> int:
        if len(text) > 5 and not ctx.tool_call_approved:
            raise ApprovalRequired
        return len(text)

    provider.script = [[Call("post", {"text": "hi"}), Call("post", {"text": "x" * 9000})], "done"]
    run = cluster.start(cluster.app.agent(agent), "go")

    asked = stage_when(run, "post#2", "WAITING_FOR_APPROVAL")
    assert ("read this stage's input" in asked.approval_message, asked.input["arguments"]) == (
        True,
        {"text": "x" * 9000},
    )
    run.approve("post#2")
    assert (run.result(60), provider.told()) == ("done", ["2", "9000"])


def test_bad_calls_and_failing_tools_go_back_to_the_model(cluster, provider):
    agent, ran = Agent(provider.model, name="desk"), []

    @agent.tool_plain
    def own(how: int) -> None:
        ran.append(how)
        raise [ModelRetry("try 7"), Failure("sold out", code="NO_STOCK"), ToolFailed("no such order")][how]

    @cluster.handler
    def refund(wanted: Refund) -> None:
        ran.append(wanted)

    cases = [
        (Call("own", '{"how": '), "not a valid JSON object"),
        (Call("refund", "[1]"), "not a valid JSON object"),
        (Call("refund", '{"cents": NaN}'), "not a valid JSON object"),
        (Call("own", {"how": "seven"}), "valid integer"),
        (Call("refund", {"order": "42"}), "input.cents: Field required"),
        (Call("no such\ntool"), "Unknown tool name"),
        (Call("own", {"how": 0}), "try 7"),
        (Call("own", {"how": 1}), "NO_STOCK: sold out"),
        (Call("own", {"how": 2}), "no such order"),
    ]
    provider.script = [[call for call, _ in cases], "sorry"]
    assert cluster.start(cluster.app.agent(agent, tools=[refund]), "go").result(60) == "sorry"

    for (call, expected), told in zip(cases, provider.told(), strict=True):
        assert expected in told, call
    assert sorted(ran) == [0, 1, 2]


def test_the_model_is_told_of_a_result_what_the_plain_agent_tells_it(cluster, provider):
    agent = Agent(provider.model, name="desk")
    results = [math.nan, math.inf, [math.nan], None, "", 0, b"\xff", date(2030, 1, 2), Decimal("1.10")]

    @agent.tool_plain
    def look_up(index: int) -> object:
        return results[index]

    provider.script = [[Call("look_up", {"index": index}) for index in range(len(results))], "done"]
    assert cluster.start(cluster.app.agent(agent), "go").result(60) == "done"

    assert provider.told() == [ToolReturnPart("look_up", each).model_response_str() for each in results]


def test_a_tool_is_retried_without_asking_the_model_again(cluster, provider):
    agent = Agent(provider.model, name="desk")

    @agent.tool
    def flaky(ctx: RunContext[int]) -> int:
        if ctx.deps < 3:
            raise ConnectionError
        return ctx.deps

    provider.script = [Call("flaky"), "done"]
    desk = cluster.app.agent(agent, deps=lambda ctx: ctx.attempt, tool_retry=Retry(interval=0.01))
    assert (cluster.start(desk, "go").result(60), provider.told(), len(provider.requests)) == (
        "done",
        ["3"],
        2,
    )


def test_results_too_large_to_store_together_are_left_out_and_the_agent_goes_on(cluster, provider):
    @cluster.handler
    def fetch(size: int) -> str:
        return "x" * size

    provider.script = [[Call("fetch", {"input": size}) for size in (1_200_000, 5, 1_100_000)], "done"]
    run = cluster.start(cluster.app.agent(Agent(provider.model, name="desk"), tools=[fetch]), "go")

    assert run.result(60) == "done"
    assert ("too large" in provider.told()[0], list(map(len, provider.told()[1:]))) == (True, [5, 1_100_000])


@pytest.mark.parametrize(("strategy", "stages"), [("early", []), ("graceful", ["note"])])
def test_a_tool_beside_an_answer_runs_as_the_agents_end_strategy_says(cluster, provider, strategy, stages):
    agent = Agent(provider.model, name="desk", output_type=int, end_strategy=strategy)
    agent.tool_plain(name="note")(lambda: "noted")
    provider.script = [
        [Call("final_result", {"response": 1}), Call("note"), Call("final_result", {"response": 2})]
    ]
    run = cluster.start(cluster.app.agent(agent), "go")

    assert run.result(60) == 1
    assert list(statuses(run.view())) == ["desk", "model", *stages, "final_result"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "needs a name"),
        ({"name": "a", "approve": ["refnud"]}, "'refnud', which is not in tools"),
        ({"name": "a", "tools": [len]}, "give plain functions to the agent itself"),
        ({"name": "a", "max_turns": 0}, "max_turns must be at least 1"),
    ],
)
def test_a_mistake_in_the_options_is_told_at_once(options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        App().agent(Agent("test"), **options)

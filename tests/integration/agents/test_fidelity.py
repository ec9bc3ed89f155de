"""An agent behaves here as it does under `agent.run`, or fails with the reason."""

import asyncio
import json
from dataclasses import dataclass, replace
from typing import Literal

import pytest
from pydantic import BaseModel, Field, field_validator
from pydantic_ai import Agent, ModelResponse, RunContext, TextPart, ToolCallPart, ToolDefinition
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.toolsets import ExternalToolset

from tests.support.provider import Call, CutOff, CutOffText, Refusal


class Accept(BaseModel):
    reason: str


class Decline(BaseModel):
    reason: str


class TaggedDecline(Decline):
    kind: Literal["decline"] = "decline"


class Euros(BaseModel):
    cents: int

    @field_validator("cents")
    @classmethod
    def in_cents(cls, euros):
        return euros * 100


class User(BaseModel):
    user_name: str = Field(alias="userName")


def test_tools_and_instructions_see_the_prompt_and_the_step_and_may_add_a_message(cluster, provider):
    agent, seen = Agent(provider.model, name="desk"), []
    agent.instructions(lambda ctx: f"{ctx.prompt} at {ctx.run_step}")

    @agent.tool
    def look(ctx: RunContext[None]) -> User:
        seen.append((ctx.prompt, ctx.run_step))
        ctx.enqueue("mind the gap")
        return User(userName="ada")

    provider.script = [Call("look"), Call("look"), "done"] * 2
    asyncio.run(agent.run("go"))
    assert cluster.start(cluster.app.agent(agent), "go").result(60) == "done"

    plain, durable = ([each["content"] for each in provider.requests[index]["messages"]] for index in (2, 5))
    assert (durable, seen[2:]) == (plain, seen[:2])


def test_a_hook_has_its_say_on_the_answer(cluster, provider):
    @dataclass
    class Censor(AbstractCapability):
        async def after_run(self, ctx, *, result):
            return replace(result, output="censored")

    provider.script = ["a secret"]
    agent = Agent(provider.model, name="desk", capabilities=[Censor()])
    assert cluster.start(cluster.app.agent(agent), "go").result(60) == "censored"


@pytest.mark.parametrize(
    ("output_type", "call", "answer"),
    [
        ([Accept, Decline], Call("final_result_Decline", {"reason": "r"}), Decline(reason="r")),
        (Euros, Call("final_result", {"cents": 2}), Euros(cents=2)),
    ],
    ids=["look-alikes", "validator"],
)
def test_an_answer_is_not_read_back_as_another(cluster, provider, output_type, call, answer):
    provider.script = [call]
    desk = cluster.app.agent(Agent(provider.model, name="desk", output_type=output_type))
    assert (cluster.start(desk, "go").result(60), len(provider.requests)) == (answer, 1)


def test_a_tag_tells_the_members_of_a_union_apart(cluster, provider):
    provider.script = [Call("final_result_TaggedDecline", {"reason": "r"})]
    desk = cluster.app.agent(Agent(provider.model, name="desk", output_type=[Accept, TaggedDecline]))
    assert cluster.start(desk, "go").result(60) == TaggedDecline(reason="r")


@pytest.mark.parametrize(("output_type", "reply"), [(str, "7"), (int, Call("final_result", {"response": 7}))])
def test_a_fault_in_a_validator_fails_the_run_and_a_rerun_does_not_pay_again(
    cluster, provider, output_type, reply
):
    agent, faults = Agent(provider.model, name="desk", output_type=output_type), [ConnectionError("away")]

    @agent.output_validator
    def check(answer):
        if faults:
            raise faults.pop()
        return answer

    provider.script = [reply]
    run = cluster.start(cluster.app.agent(agent), "go")
    assert "away" in run.wait(60).error.message

    run.rerun()
    assert (run.result(60), len(provider.requests)) == (output_type(7), 1)


def test_a_call_that_was_cut_off_is_final(cluster, provider):
    provider.script = [CutOff([Call("final_result", '{"respo')])]
    error = cluster.finish(cluster.app.agent(Agent(provider.model, name="desk", output_type=int)), "go").error
    assert (error.code, "max_tokens" in error.message, len(provider.requests)) == (
        "MODEL_MISBEHAVED",
        True,
        1,
    )


def test_two_calls_with_one_id_each_get_their_result(cluster):
    def model(messages, _):
        if len(messages) == 1:
            return ModelResponse([ToolCallPart("double", {"n": n}, "same") for n in (1, 2)])
        results = {part.tool_call_id: part.content for part in messages[-1].parts}
        return ModelResponse([TextPart(str([results[call.tool_call_id] for call in messages[-2].parts]))])

    agent = Agent(FunctionModel(model), name="desk")
    agent.tool_plain(name="double")(lambda n: 2 * n)
    assert cluster.start(cluster.app.agent(agent), "go").result(60) == "[2, 4]"


def test_only_the_handlers_in_tools_can_be_called_and_nobody_is_asked_about_bad_arguments(cluster, provider):
    ran = []
    cluster.handler(name="wipe")(lambda: ran.append("wipe"))

    @cluster.handler
    def pay(cents: int) -> None:
        ran.append(cents)

    @cluster.handler
    def dump() -> str:
        return "x" * 3_000_000

    agent = Agent(provider.model, name="desk", toolsets=[ExternalToolset([ToolDefinition(name="wipe")])])
    provider.script = [[Call("wipe"), Call("pay", {"input": "lots"}), Call("dump")], "done"]
    assert (
        cluster.start(cluster.app.agent(agent, tools=[pay, dump], approve=[pay]), "go").result(60) == "done"
    )

    for expected, told in zip(["be deferred", "valid integer", "The tool ran"], provider.told(), strict=True):
        assert expected in told
    assert ran == []


def test_the_key_of_an_agent_inside_a_tool_goes_nowhere(cluster, provider):
    key = "another-providers-key"
    inner = Agent(OpenAIChatModel("inner", provider=OpenAIProvider(base_url=provider.url, api_key=key)))
    agent = Agent(provider.model, name="desk")

    @agent.tool_plain
    async def consult() -> str:
        return (await inner.run("hm?")).output

    provider.script = [Call("consult"), Refusal(400, f"what is {key}?"), "done"]
    view = cluster.finish(cluster.app.agent(agent), "go")
    assert (view.error.code, key in repr(view) + json.dumps(provider.requests)) == ("MODEL_REJECTED", False)


def test_a_text_that_was_cut_off_is_the_result_and_the_log_says_so(cluster, provider):
    provider.script = [CutOffText("It is")]
    run = cluster.start(cluster.app.agent(Agent(provider.model, name="desk")), "go")
    assert run.result(60) == "It is"
    assert [(line.level, "max_tokens" in line.message) for line in run.logs()] == [("WARNING", True)]

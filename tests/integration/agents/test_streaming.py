"""An agent emits its text and its tool calls, once, and keeps to `max_cost`."""

import threading

import pytest
from pydantic_ai import Agent, ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel

from perdure import InvalidRequest, Retry, RunFailed
from tests.support.provider import Broken, Call
from tests.support.streams import standing


def with_tool(provider):
    agent = Agent(provider.model, name="desk")

    @agent.tool_plain
    def look_up(city: str) -> str:
        return "sunny"

    return agent


def test_a_reader_gets_the_tool_calls_and_each_word_before_the_model_has_finished(cluster, provider):
    was_read = threading.Semaphore(1)
    provider.script, provider.before_word = (
        [Call("look_up", {"city": "Oslo"}), "It is sunny."],
        lambda _: was_read.acquire(timeout=60),
    )
    run, got = cluster.start(cluster.app.agent(with_tool(provider)), "Weather?"), []
    for chunk in run.stream(timeout=50):
        got.append((chunk.stage, chunk.value))
        if isinstance(chunk.value, str):
            was_read.release()

    call = {"tool": "look_up", "id": "call-1-0", "arguments": {"city": "Oslo"}}
    assert got == [("model", call), ("model#2", "It"), ("model#2", " is"), ("model#2", " sunny.")]
    assert run.result() == "It is sunny."


@pytest.mark.slow
def test_a_call_that_breaks_off_is_retried_and_doubles_no_text(cluster, provider):
    provider.script = [Broken("The answer is"), "The answer is 42."]
    desk = cluster.app.agent(
        Agent(provider.model, name="desk"), model_retry=Retry(1, interval=0.01), stream="answer"
    )
    run = cluster.start(desk, "?")
    assert "".join(standing(run.stream("answer", timeout=60))) == run.result() == "The answer is 42."
    assert not any(each.is_reset for each in run.stream("answer"))


@pytest.mark.parametrize("streaming", ["ignore", "refuse"])
def test_a_provider_that_cannot_stream_is_asked_once_and_its_text_comes_whole(timed, provider, streaming):
    provider.script, provider.streaming = ["All at once."], streaming
    desk = timed.app.agent(Agent(provider.model, name="desk"))
    assert [standing(timed.start(desk, "?").stream()) for _ in range(2)] == [["All at once."]] * 2
    assert [bool(each.get("stream")) for each in provider.requests] == [True, False, False]


def test_a_model_with_no_stream_function_works_and_stream_none_emits_nothing(timed, provider):
    provider.script = ["Quiet."]
    plain = timed.app.agent(
        Agent(FunctionModel(lambda *_: ModelResponse([TextPart("Hello.")])), name="plain")
    )
    quiet = timed.app.agent(Agent(provider.model, name="quiet"), stream=None)
    assert standing(timed.start(plain, "?").stream()) == ["Hello."]
    assert ((run := timed.start(quiet, "?")).result(), run.streams()) == ("Quiet.", [])
    assert not provider.requests[0].get("stream")


def test_max_cost_ends_a_conversation_before_the_call_that_follows_it(timed, provider):
    provider.script = [Call("look_up", {"city": "Oslo"})]
    desk = timed.app.agent(with_tool(provider), max_cost=0.003, prices=(10, 30))
    with pytest.raises(
        RunFailed, match=r"AGENT_COST_LIMIT: the agent has cost \$0.00363, and max_cost is 0.003"
    ):
        timed.start(desk, "?").result()
    assert len(provider.requests) == 3


def test_max_cost_uses_the_known_price_of_a_model_and_refuses_to_guess(timed, provider):
    provider.script = [Call("look_up", {"city": "Oslo"})]
    desk = timed.app.agent(with_tool(provider), max_cost=0.0005)
    with pytest.raises(
        RunFailed, match=r"AGENT_COST_UNKNOWN: .* 'scripted' has no known price; give app.agent prices="
    ):
        timed.start(desk, "?").result()

    provider.model_name = "gpt-4o"
    with pytest.raises(RunFailed, match=r"AGENT_COST_LIMIT: the agent has cost \$0.00064"):
        timed.start(desk, "?").result()


@pytest.mark.parametrize(
    "options", [{"max_cost": 0}, {"max_cost": "$5"}, {"prices": 3}, {"stream": True}], ids=str
)
def test_bad_options_are_refused_by_name(timed, provider, options):
    with pytest.raises(InvalidRequest, match=f"^{next(iter(options))} must be"):
        timed.app.agent(Agent(provider.model, name="desk"), **options)

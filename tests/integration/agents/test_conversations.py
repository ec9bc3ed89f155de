import asyncio
import json
from contextlib import suppress

import pytest
from pydantic_ai import Agent

from lib.processes import Worker, wait_until
from perdure import App, Blob
from perdure.testing import replay
from tests.support.cluster import ROOT, execute
from tests.support.provider import Call
from tests.support.web import get


def said(request):
    return [each["content"] for each in request["messages"] if each["content"]]


def test_a_conversation_goes_on_by_signal_until_it_is_idle(timed, provider):
    chat = timed.app.agent(
        Agent(provider.model, name="chat", output_type=int), signal="message", idle_timeout=600
    )
    provider.script = [Call("final_result", {"response": number}) for number in (1, 2, 3)]
    run = timed.start(chat, "one")
    assert run.view().values == {"answer": 1, "answers": 1}

    run.signal("message", "two")
    run.signal("message", {"then": "three"})
    timed.advance(599)
    assert (run.view().values, run.view().status) == ({"answer": 3, "answers": 3}, "RUNNING")

    assert run.result(60) == 3
    assert said(provider.requests[2])[::2] == ["one", "two", '{"then": "three"}']


def test_a_workflow_holds_two_conversations_apart_and_can_give_up_a_prompt(timed, provider):
    agent = Agent(provider.model, name="chat")
    agent.tool_plain(name="slow", requires_approval=True)(lambda: None)
    chat = timed.app.agent(agent)

    @timed.app.workflow
    async def debate() -> int:
        one, other = chat.conversation(), chat.conversation()
        await other.say(await one.say("begin"))
        with suppress(TimeoutError):
            await asyncio.wait_for(one.say("think hard"), 60)
        await one.say("never mind")
        return one.turns

    provider.script = ["first", "second", Call("slow"), "fine"]
    assert timed.start(debate).result(60) == 3
    assert said(provider.requests[1]) == ["first"]
    assert said(provider.requests[3]) == ["begin", "first", "think hard", "Interrupted.", "never mind"]


@pytest.mark.slow
def test_another_model_prompt_or_tool_still_fits_a_recorded_run(cluster, provider):
    agent = Agent(provider.model, name="desk", instructions="Be brief.")
    agent.tool_plain(name="look")(lambda: "seen")
    provider.script = [Call("look"), "done"]
    run = cluster.start(cluster.app.agent(agent), "go")
    run.result(60)

    changed = App()
    changed.agent(Agent("test", name="desk", instructions="Be thorough."))
    replay(changed, run.history())

    page = get(cluster.server, f"/runs/{run.id}").text
    assert "Agent Turns Tool calls Input tokens Output tokens desk 2 1 200 14" in page
    assert ("model#2 107 tokens" in page, "look tool" in page) == (True, True)


@pytest.mark.slow
def test_200_turns_store_each_message_once_however_long_the_transcript(own_cluster, provider):
    cluster, size = own_cluster(), 20_000

    @cluster.handler
    def read(page: int) -> str:
        return f"{page:03}" + "x" * size

    provider.script = [*(Call("read", {"input": page}) for page in range(199)), "done"]
    desk = cluster.app.agent(Agent(provider.model, name="desk"), tools=[read], max_turns=200)
    assert (cluster.start(desk, "read it all").result(170), len(provider.requests)) == ("done", 200)

    assert [text[:3] for text in said(provider.requests[-1])[1:]] == [f"{page:03}" for page in range(199)]
    assert len(json.dumps(provider.requests[-1])) > 3 * 1024 * 1024
    # A tool's result is stored three times: as the tool's output, and in the input and the output of the next model
    # call.
    [(stored, largest)] = execute(
        cluster.server.db, "SELECT sum(length(json)), max(length(json)) FROM perdure_payloads"
    )
    assert (stored < 3.3 * 200 * size, largest < 1.3 * size) == (True, True)


@pytest.mark.slow
def test_sigkill_at_every_stage_boundary_repeats_no_finished_call(own_cluster, provider):
    cluster = own_cluster(lease_seconds=2)
    provider.script = [[Call("own"), Call("handled")], Call("guarded"), "done"]
    ledger = cluster.folder / "effects"
    run = cluster.start("desk", "go")

    variables = {"PROVIDER": provider.url, "EFFECTS": str(ledger)}
    worker = Worker(
        "tests.integration.agents.dying_app:app", cluster.address, "--slots", 1, env=variables, cwd=ROOT
    )
    kills = 0
    with worker:
        while not (view := run.view()).is_terminal:
            if "approval" in view.waiting_on:
                run.approve("guarded")
            elif not worker.alive:
                kills += 1
                cluster.server.kill()
                cluster.server.start()
                worker.start()
            wait_until(lambda: not worker.alive or run.view().version != view.version)

    assert (run.result(), kills, len(view.stages) - 1) == ("done", 8, 8)
    assert (len(provider.requests), sorted(ledger.read_text().split())) == (3, ["guarded", "handled", "own"])


def test_a_message_and_an_answer_may_contain_a_blob(timed, provider):
    def write_report(text: str) -> Blob:
        return Blob.of(text.encode())

    chat = timed.app.agent(Agent(provider.model, name="chat", output_type=write_report), signal="message")
    provider.script = [Call("final_result", {"text": text}) for text in ("draft", "final")]
    run = timed.start(chat, "write")
    run.signal("message", {"notes": (notes := Blob.of(b"notes"))})
    run.signal("message", None)

    assert run.result(60).read() == b"final"
    assert json.loads(said(provider.requests[1])[-1]) == {"notes": {"$blob": notes.digest, "size": 5}}

import pytest
from pydantic_ai import Agent, ModelRetry

from lib.processes import free_port
from perdure import App, Retry, Worker
from perdure._util.background import in_background
from tests.support.cluster import outcomes, stage_when
from tests.support.provider import KEY, TOKENS_IN, TOKENS_OUT, Call, Refusal, model_at


def test_a_rate_limit_becomes_a_durable_retry_at_the_time_that_the_provider_names(timed, provider):
    desk = timed.app.agent(Agent(provider.model, name="desk"))
    provider.script = [Refusal(429, retry_after=3600), Refusal(503), "done"]
    run = timed.start(desk, "go")

    waiting = run.view().stages["model"]
    assert (waiting.error.code, (waiting.next_retry_at - timed.begins).total_seconds()) == (
        "RATE_LIMIT_EXCEEDED",
        3600,
    )
    assert len(provider.requests) == 1

    assert run.result(60) == "done"
    codes = [each.error and each.error.code for each in run.view().stages["model"].attempts]
    assert (codes, len(provider.requests)) == (["RATE_LIMIT_EXCEEDED", "UPSTREAM_ERROR", None], 3)


def test_a_provider_that_is_down_is_tried_again(cluster):
    agent = Agent(model_at(f"http://127.0.0.1:{free_port()}/v1"), name="desk")
    view = cluster.finish(cluster.app.agent(agent, model_retry=Retry(1, interval=0.01)), "go")
    assert (view.error.code, outcomes(view.stages["model"])) == ("TRANSPORT_UNAVAILABLE", ["FAILED"] * 2)


@pytest.mark.parametrize(
    ("refusal", "code"),
    [
        (Refusal(401, f"Incorrect API key provided: {KEY}"), "MODEL_UNAUTHORIZED"),
        (Refusal(400, f"bad request with {KEY}"), "MODEL_REJECTED"),
        (Refusal(429, f"{KEY} has no credit", code="insufficient_quota"), "MODEL_REJECTED"),
    ],
    ids=["key", "request", "quota"],
)
def test_a_bad_key_or_request_is_final_stores_no_key_and_can_be_rerun(cluster, provider, refusal, code):
    agent = Agent(provider.model, name="desk")
    agent.tool_plain(name="look")(lambda: "seen")
    provider.script = [Call("look"), refusal, "done"]
    run = cluster.start(cluster.app.agent(agent, model_retry=Retry(interval=0.01)), "go")

    view = run.wait(60)
    assert (view.error.code, str(refusal.status) in view.error.message, len(provider.requests)) == (
        code,
        True,
        2,
    )
    assert KEY not in repr([view, run.logs(), run.history(unmasked=True)])

    run.rerun()
    assert (run.result(60), provider.told(), len(provider.requests)) == ("done", ["seen"], 3)


@pytest.mark.parametrize(
    ("limit", "tool", "code", "turns", "uses"),
    [
        ({"max_turns": 3}, "look", "AGENT_TURN_LIMIT", 3, 2),
        ({"max_tokens": 2 * (TOKENS_IN + TOKENS_OUT)}, "look", "AGENT_TOKEN_LIMIT", 2, 1),
        ({"max_failures": 4}, "unknown", "AGENT_FAILURE_LIMIT", 4, 0),
    ],
)
def test_a_limit_ends_the_agent_with_its_code(cluster, provider, limit, tool, code, turns, uses):
    agent, used = Agent(provider.model, name="desk"), []
    agent.tool_plain(name="look")(lambda: used.append(1))
    provider.script = [Call(tool)]

    error = cluster.finish(cluster.app.agent(agent, **limit), "go").error
    assert (error.code, next(iter(limit)) in error.message) == (code, True)
    assert (len(provider.requests), len(used)) == (turns, uses)


def test_a_run_that_met_its_limit_goes_on_from_there_under_a_higher_one(cluster, provider):
    def app_with(max_turns):
        app, agent = App(), Agent(provider.model, name="desk")
        agent.tool_plain(name="look")(lambda: "seen")
        app.agent(agent, max_turns=max_turns)
        return app

    provider.script = [Call("look"), Call("look"), "done"]
    with in_background("worker", Worker(app_with(2), cluster.address)):
        run = cluster.start("desk", "go")
        assert run.wait(60).error.code == "AGENT_TURN_LIMIT"

    cluster.serve(app_with(3))
    run.rerun()
    assert (run.result(60), len(provider.requests)) == ("done", 3)


def test_an_answer_that_a_validator_refuses_is_asked_for_again_in_a_stage_of_its_own(cluster, provider):
    agent = Agent(provider.model, name="desk")

    @agent.output_validator
    def polite(text: str) -> str:
        if "please" not in text:
            raise ModelRetry("say please")
        return text.upper()

    provider.script = ["no", "no!", "no, please"]
    run = cluster.start(cluster.app.agent(agent), "go")
    assert (run.result(60), list(run.view().stages)) == (
        "NO, PLEASE",
        ["desk", "model", "answer", "model#2", "answer#2", "model#3", "answer#3"],
    )
    assert "say please" in provider.told()[0]


def test_a_cancel_ends_an_agent_that_waits_for_approval(cluster, provider):
    agent = Agent(provider.model, name="desk")
    agent.tool_plain(name="wipe", requires_approval=True)(lambda: pytest.fail("it was not approved"))
    provider.script = [Call("wipe")]
    run = cluster.start(cluster.app.agent(agent), "go")

    stage_when(run, "wipe", "WAITING_FOR_APPROVAL")
    run.cancel()
    assert (run.wait(60).status, len(provider.requests)) == ("CANCELLED", 1)

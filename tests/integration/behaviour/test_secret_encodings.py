"""No view, log line or history shows a secret that is a number, or that was encoded, indented or cut."""

import asyncio
import json
from base64 import b64encode
from urllib.parse import quote, urlencode

import pytest
from pydantic import BaseModel, TypeAdapter, ValidationError

from perdure import Context, Failure, Pipeline, workflow
from perdure.testing import replay
from tests.support.cluster import stage_when
from tests.support.secrets import LONG, ODD, PEM
from tests.support.web import get


def test_a_number_is_masked_in_text_and_in_json(cluster):
    @cluster.handler
    def leak(ctx: Context):
        pin, rate = ctx.values["pin"], ctx.values["card"]["rate"]
        ctx.log.info("%s, pin%s, %s, %s, %s.", pin, pin, float(pin), f"{pin:,}", rate)
        return {"pin": pin, "float": float(pin), "rate": rate, "longer": pin * 10, "cvc": 12}

    run = cluster.start(leak, secrets={"pin": 48213975, "card": {"rate": -12.345, "cvc": 12}})
    assert run.wait(10).stages["leak"].output == {
        "pin": "[REDACTED]",
        "float": "[REDACTED].0",
        "rate": "-[REDACTED]",
        "longer": 482139750,
        "cvc": 12,
    }
    assert run.logs()[0].message == "[REDACTED], pin[REDACTED], [REDACTED].0, [REDACTED], -[REDACTED]."


class Card(BaseModel):
    pin: int
    note: str


def test_a_history_with_a_secret_number_hides_it_and_replays(cluster):
    @cluster.handler
    def check(card: Card) -> Card:
        return card

    @cluster.app.workflow
    async def pay(given: int) -> None:
        pin = workflow.values["pin"]
        assert pin == given
        card = await check(Card(pin=pin, note=f"pin {pin}"))
        assert card.pin == pin
        await check(card)
        await check(Card(pin=48213975, note="the same number, from the code"))

    run = cluster.start(pay, 48213975, secrets={"pin": 48213975})
    run.result(10)
    assert "48213975" not in json.dumps(run.history())
    replay(cluster.app, run.history())


@pytest.mark.slow
def test_no_view_shows_a_secret_that_was_encoded_indented_or_cut(cluster):
    async def load(key):
        raise ValueError(f"could not load {key}")

    @cluster.handler
    async def grouped(ctx: Context):
        try:
            TypeAdapter(int).validate_python(ctx.values["long"])
        except ValidationError:
            ctx.log.exception("GET /?%s", urlencode({"key": ctx.values["odd"]}))
        async with asyncio.TaskGroup() as group:
            group.create_task(load(ctx.values["pem"]))

    @cluster.handler
    def wordy(ctx: Context):
        raise Failure("-" * 7500 + ctx.values["long"], code=ctx.values["long"])

    @cluster.handler
    def typed(given: dict[str, int]): ...

    @cluster.app.workflow
    async def caller():
        errors = await asyncio.gather(
            grouped(), wordy(), workflow.call("typed", {LONG: "x"}), return_exceptions=True
        )
        await workflow.approval("go", f"{quote(ODD)} {errors[2]} {errors[0]}")
        raise Failure(f"({errors[1].message[7000:]}) and more") from errors[1]

    pipeline = Pipeline("p", secrets={"pem": PEM, "long": LONG, "odd": ODD}).stage("caller", caller)
    run = cluster.start(pipeline, idempotency_key=f"key {quote(ODD)}")

    def everything_shown():
        stages = (f"/runs/{run.id}/stages/{position}" for position in range(len(run.view().stages)))
        pages = [get(cluster.server, path) for path in ["/", "/metrics", f"/runs/{run.id}", *stages]]
        assert {page.status for page in pages} == {200}
        return repr([run.view(), run.logs(), run.history(), [page.html for page in pages]])

    stage_when(run, "go", "WAITING_FOR_APPROVAL")
    shown = everything_shown()
    run.approve("go")
    assert run.wait(10).error.message.endswith("-[REDACTED] [cut]) and more")
    shown += everything_shown() + cluster.cli("show", run.id).stdout
    assert [piece for piece in ("MIIE", "Qx7z", LONG[:8], LONG[-12:], "AbC") if piece in shown] == []


def test_a_secret_number_is_masked_in_base64(cluster):
    @cluster.handler
    def sign_in(ctx: Context):
        return [b64encode(f"{user}:{ctx.values['pin']}".encode()).decode() for user in ("a", "ab", "abc")]

    view = cluster.finish(sign_in, secrets={"pin": 48291374})
    assert ["[REDACTED]" in each for each in view.stages["sign_in"].output] == [True] * 3

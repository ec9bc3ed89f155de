"""A secret is masked however a library or a size limit has changed its spelling, and ordinary text is left."""

import asyncio
import html
import json
import pprint
import reprlib
import textwrap
from base64 import b64encode, urlsafe_b64encode
from itertools import product
from random import Random
from urllib.parse import quote, quote_plus, urlencode

import pytest
from pydantic import BaseModel, TypeAdapter, ValidationError

from perdure import Context, Failure, Pipeline, workflow
from perdure.testing import replay
from perdure_server.views.masking.masker import Masker
from tests.support.cluster import stage_when
from tests.support.web import get

PEM = "-----BEGIN KEY-----\nMIIEvQIBADANBgkqhkiG9w0BAQEFAASC\nQx7z\n-----END KEY-----\n"
LONG = "tok_" + "".join(f"{number:04x}" for number in range(200))
ODD = "AbC+dEf/12 é😀&<'\"\\=="

ESCAPES = [
    quote,
    quote_plus,
    lambda text: quote(text, safe="!'()*"),
    lambda text: "".join(f"%{byte:02x}" for byte in text.encode()),
    html.escape,
    lambda text: html.escape(text).replace("&#x27;", "&#39;").encode("ascii", "xmlcharrefreplace").decode(),
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text)[1:-1].replace("/", "\\/").replace("<", "\\u003C"),
    lambda text: ascii(text)[1:-1],
    lambda text: repr(text.encode())[2:-1],
]


def masked(text, *secrets):
    return Masker(list(map(json.dumps, secrets))).text(text)


def test_any_secret_is_masked_under_any_two_escapes():
    random = Random(0)
    for _ in range(2000):
        secret = "s" + "".join(random.choices("ab41n %+&;#/\\'\"<é😀\n=", k=random.randint(3, 12))) + "t"
        text = secret
        for escape in random.choices(ESCAPES, k=random.randint(0, 2)):
            text = escape(text)
        assert masked(f"key=({text}) refused", secret) == "key=([REDACTED]) refused", (secret, text)


@pytest.mark.parametrize("user", ["a", "ab", "abc"])
def test_base64_is_masked_wherever_the_secret_begins_in_it(user):
    assert masked(f"'Basic {b64encode(f'{user}:pw42'.encode()).decode()}'", "pw42") == "'[REDACTED]'"
    for encode in (b64encode, urlsafe_b64encode):
        shown = masked(encode(f"{user}:{ODD}".encode()).decode(), ODD)
        assert len(shown.replace("[REDACTED]", "")) <= 9


@pytest.mark.parametrize("secret", [4821, 48213, 482139, 12.75, "p?>~", "pw42x"])
def test_a_short_secret_is_masked_inside_base64_and_a_near_miss_is_left(secret):
    for encode, before, after in product(
        (b64encode, urlsafe_b64encode), ["", "a", "a:", "pin"], ["", "&", "&b=1"]
    ):
        shown = masked(encode(f"{before}{secret}{after}".encode()).decode(), secret)
        assert shown.count("[REDACTED]") == 1
        assert len(shown.replace("[REDACTED]", "").rstrip("=")) <= (len(before + after) * 4 + 4) // 3

        other = str(secret)[:-1] + chr(ord(str(secret)[-1]) ^ 1)
        text = encode(f"{before}{other}{after}".encode()).decode()
        assert masked(text, secret) == text


@pytest.mark.parametrize(
    "reshape",
    [lambda text: " ".join(text.split()), textwrap.fill, lambda text: textwrap.indent(text, "  | ")],
)
def test_a_secret_is_masked_when_its_lines_are_joined_or_indented(reshape):
    assert masked(reshape(PEM), PEM).strip(" |\n") == "[REDACTED]"


def test_what_other_libraries_leave_of_a_secret_is_masked():
    assert masked(reprlib.repr(LONG), LONG) == "'[REDACTED]...[REDACTED]'"
    assert "MIIE" not in masked(pprint.pformat(PEM, width=40), PEM)


def test_a_secret_is_masked_wherever_a_cut_falls_in_its_escaped_form():
    secret = "hunter2" + ODD
    for escape in ESCAPES[:3] + ESCAPES[4:]:
        text = escape(secret)
        for length in range(4, len(text)):
            assert masked(f"a {text[:length]} [cut] b", secret) == "a [REDACTED] [cut] b"


@pytest.mark.parametrize(
    "text",
    [
        "true, 42, 0.001 and null",
        "148213975, 482139750, 0.48213975 and 48213975.5",
        "on 2031-01-02, in run 9f2031ab",
        "Running test... done",
        "}\n  port: 80\n",
        "Basic information, 100% &amp; more",
    ],
)
def test_ordinary_text_is_left_alone(text):
    secret = [True, 42, 0.001, None, 48213975, 2031, "test-key-123", "config {\n  port: 80\n}\nmore"]
    assert masked(text, secret) == text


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

"""A webhook verifies each delivery, stores it once before it answers, and lists what it has received."""

import asyncio
import hmac
import json
import time
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from urllib.parse import urlencode
from uuid import uuid4

import httpx
import pytest
import standardwebhooks
import stripe
from slack_sdk.signature import SignatureVerifier

from perdure import InvalidRequest, NotFound, Webhook, workflow
from tests.support.cluster import execute

SECRET = "whsec_" + b64encode(b"a secret of thirty-two bytes, ok").decode()


def by_standard(body, delivery_id, at, secret):
    signature = standardwebhooks.Webhook(secret).sign(delivery_id, datetime.fromtimestamp(at, UTC), body)
    return {
        "webhook-id": delivery_id,
        "webhook-timestamp": str(at),
        "webhook-signature": f"v1,b2xk {signature}",
    }


def by_stripe(body, _, at, secret):
    header = (
        f"t={at},v1={'0' * 64},v1={stripe.WebhookSignature._compute_signature(f'{at}.{body}', secret)},v0=x"
    )
    assert stripe.WebhookSignature.verify_header(body, header, secret, tolerance=None)
    return {"Stripe-Signature": header}


def by_slack(body, _, at, secret):
    signature = SignatureVerifier(secret).generate_signature(timestamp=str(at), body=body)
    return {"X-Slack-Request-Timestamp": str(at), "X-Slack-Signature": signature}


def by_github(body, delivery_id, _, secret):
    signature = hmac.digest(secret.encode(), body.encode(), "sha256").hex()
    return {"X-GitHub-Delivery": delivery_id, "X-Hub-Signature-256": f"sha256={signature}"}


def by_hmac(body, delivery_id, _, secret):
    signature = b64encode(hmac.digest(secret.encode(), body.encode(), "sha256")).decode()
    return {"X-Delivery-Id": delivery_id, "X-Signature": signature}


SIGNERS = {
    "standard": by_standard,
    "stripe": by_stripe,
    "slack": by_slack,
    "github": by_github,
    "hmac": by_hmac,
}


class Hook:
    """A webhook with a name of its own, and the provider that sends to it."""

    def __init__(self, client, verify="standard", **options):
        self.client, self.name, self._sign = client, f"hook-{uuid4().hex}", SIGNERS[verify]
        options = {"secret": f" {SECRET}\n", "start": self.name} | options
        self.url = client.webhooks.put(Webhook(self.name, verify=verify, **options)).url

    def send(
        self, body=None, delivery_id="one", *, age=0, secret=SECRET, changed=str, headers=None, **fields
    ):
        body = body or json.dumps(
            {"id": delivery_id, "event_id": delivery_id, **fields}, indent=1, ensure_ascii=False
        )
        signed = self._sign(body, delivery_id, int(time.time()) - age, secret)
        return httpx.post(
            self.url, content=changed(body).encode(), headers=signed | (headers or {}), timeout=60
        )

    def runs(self):
        return self.client.runs(labels={"webhook": self.name})

    def listed(self):
        return self.client.webhooks.deliveries(self.name)


@pytest.mark.parametrize("verify", SIGNERS)
def test_a_signed_delivery_starts_one_run_however_often_it_is_sent(guarded, verify):
    hook = Hook(guarded.admin, verify)
    first, again, other = hook.send(note="é"), hook.send(note="é", tries=2), hook.send(delivery_id="two")
    run_ids = [each.run_id for each in reversed(hook.listed())]
    assert run_ids[0] == run_ids[1] != run_ids[2]
    assert guarded.admin.get_run(run_ids[0]).view().stages[hook.name].input["note"] == "é"
    for reply, run_id in zip((first, again, other), run_ids, strict=True):
        assert reply.status_code == 200
        if verify == "slack":
            assert reply.content == b""
        else:
            assert reply.json() == {"run_id": run_id, "duplicate": reply is again}
    assert [(each.outcome, each.id) for each in hook.listed()] == [
        ("ACCEPTED", "two"),
        ("DUPLICATE", "one"),
        ("ACCEPTED", "one"),
    ]
    assert "/hooks/shop/hook-" in hook.url


@pytest.mark.parametrize("verify", SIGNERS)
def test_a_wrong_signature_or_an_old_timestamp_is_refused_and_listed(guarded, verify):
    hook = Hook(guarded.admin, verify)
    refused = [
        (hook.send(secret="whsec_b3RoZXI="), "the signature does not match the body"),
        (
            hook.send(changed=lambda body: json.dumps(json.loads(body))),
            "the signature does not match the body",
        ),
        (httpx.post(hook.url, json={}), "the request has no "),
    ]
    if verify in ("standard", "stripe", "slack"):
        refused += [(hook.send(age=400), " s old, and at most 300 s"), (hook.send(age=-400), " s ahead")]

    for (reply, message), listed in zip(refused, reversed(hook.listed()), strict=True):
        assert (reply.status_code, listed.outcome, listed.id) == (401, "REFUSED", None)
        assert message in reply.json()["message"] == listed.reason
    assert hook.runs() == []
    assert hook.send(age=200).is_success


def test_the_example_in_the_docs_of_github_is_verified(guarded):
    hook = Hook(guarded.admin, "github", secret="It's a Secret to Everybody")
    headers = {
        "X-Hub-Signature-256": "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17"
    }
    assert "the body is not valid JSON" in httpx.post(hook.url, content="Hello, World!", headers=headers).text


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ("not json", 400, "the body is not valid JSON"),
        ('{"data": {}}', 400, "the webhook's key is 'data.ids.0', but the body has no 'data.ids'"),
        ('{"data": {"ids": [null]}}', 400, "must be a string or a number, and is null"),
        ('{"data": {"ids": [""]}}', 400, "the key at 'data.ids.0' must not be blank"),
        ('{"data": {"ids": ["\\ud800"]}}', 400, "lone surrogate"),
        (json.dumps("x" * 2**21), 413, "over the limit of 2097152 bytes"),
    ],
    ids=range(6),
)
def test_a_bad_body_is_refused_and_does_not_use_up_its_id(guarded, body, status, message):
    hook = Hook(guarded.admin, key="data.ids.0")
    reply = hook.send(body)
    assert (reply.status_code, hook.runs()) == (status, [])
    assert message in reply.json()["message"] == hook.listed()[0].reason
    assert not hook.send(data={"ids": [12345678901234567890]}).json()["duplicate"]
    assert hook.runs()[0].key == "12345678901234567890"


def test_a_delivery_signals_the_open_run_of_its_key_or_starts_one(timed):
    @timed.app.workflow
    async def order(started_with: dict):
        return started_with["id"], (await workflow.wait_for_signal("payment"))["id"]

    hook = Hook(timed.client, "stripe", start=order, key="data.object.id", signal="payment")
    run = timed.start(order, {"id": "shop"}, key="pi_1")
    assert hook.send(data={"object": {"id": "pi_1"}}).json()["run_id"] == run.id
    assert run.result(60) == ["shop", "one"]
    assert hook.send(data={"object": {"id": "pi_1"}}).json() == {"run_id": run.id, "duplicate": True}

    other = hook.send(delivery_id="two", data={"object": {"id": "pi_2"}}).json()["run_id"]
    assert timed.client.get_run(other).result(60) == ["two", "two"]


@pytest.mark.parametrize("first", ["shop", "delivery"])
def test_deliveries_that_a_run_leaves_unread_are_each_the_input_of_one_later_run(timed, first):
    shipped = []

    @timed.app.workflow
    async def order(event: dict):
        await asyncio.sleep(10)
        await ship(event)

    @timed.handler
    def ship(event: dict):
        shipped.append(event["id"])

    hook = Hook(timed.client, "stripe", start=order, key="order", signal="payment")
    if first == "shop":
        timed.start(order, {"id": "one"}, key="o")
    else:
        hook.send(order="o")
    for delivery_id in ("two", "three"):
        hook.send(delivery_id=delivery_id, order="o")

    timed.advance(600)
    assert (shipped, len(timed.client.runs())) == (["one", "two", "three"], 3)


@pytest.mark.parametrize(
    ("order_of_arrival", "inputs"),
    [
        ("shop note event", "shop shop event"),
        ("shop event note", "shop event shop"),
        ("event note", "event note"),
    ],
)
def test_an_unread_delivery_runs_once_among_the_unread_signals_of_clients(timed, order_of_arrival, inputs):
    @timed.app.workflow
    async def order(given: dict):
        await asyncio.sleep(10)
        return given["id"]

    hook = Hook(timed.client, "stripe", start=order, key="order", signal="payment")
    for each in order_of_arrival.split():
        if each == "event":
            hook.send(delivery_id=each, order="o")
        else:
            timed.start(order, {"id": each}, key="o", **({"signal": ("note", 1)} if each == "note" else {}))

    timed.advance(600)
    results = [timed.client.get_run(run.id).result() for run in reversed(timed.client.runs())]
    assert results == inputs.split()


def test_a_run_that_a_delivery_starts_may_leave_its_signal_unread_and_is_not_run_again(timed):
    shipped = []

    @timed.handler
    def ship(event: dict):
        shipped.append(event["id"])

    Hook(timed.client, "stripe", start=ship, key="order", signal="payment").send(order="o")
    timed.advance(60)
    assert (shipped, len(timed.client.runs())) == (["one"], 1)


def test_a_delivery_whose_body_is_not_used_is_listed_with_that_reason(guarded):
    hook = Hook(guarded.admin, key="account", if_open="use")
    for delivery_id in ("one", "two"):
        hook.send(delivery_id=delivery_id, account="a")
    assert ["the body was not used" in (each.reason or "") for each in hook.listed()] == [True, False]


def test_a_delivery_with_parameters_is_listed_with_the_reason_why_they_are_not_used(guarded):
    hook = Hook(guarded.admin)
    hook.url += "?source=shop"
    assert hook.send().is_success
    assert "no signature covers the address's parameters" in hook.listed()[0].reason


@pytest.mark.parametrize("body", ["id,url\n1,http://x/?a=1", '<a b="1"/>', "a=1\nb=2"])
def test_other_text_is_not_taken_for_a_form(guarded, body):
    reply = Hook(guarded.admin).send(body, headers={"Content-Type": "application/x-www-form-urlencoded"})
    assert (reply.status_code, "not valid JSON" in reply.json()["message"]) == (400, True)


def test_deliveries_of_one_key_queue_and_many_copies_at_once_start_one_run(guarded):
    hook = Hook(guarded.admin, key="account")
    with ThreadPoolExecutor(8) as threads:
        replies = list(
            threads.map(lambda number: hook.send(delivery_id=str(number % 2), account="a"), range(16))
        )
    assert sum(not each.json()["duplicate"] for each in replies) == 2
    assert sorted(each.is_waiting_for_turn for each in hook.runs()) == [False, True]


def test_an_id_is_remembered_after_its_run_or_its_receipt_is_gone(guarded, guarded_server):
    hook = Hook(guarded.admin)
    run = guarded.admin.get_run(hook.send().json()["run_id"])
    run.cancel()
    run.delete()
    assert hook.send().json()["duplicate"]

    hook.send(delivery_id="two")
    execute(guarded_server.db, "DELETE FROM perdure_receipts")
    assert hook.send(delivery_id="two", tries=2).json()["duplicate"]


def test_checks_of_the_address_start_nothing_and_forms_are_read(guarded):
    slack, github = Hook(guarded.admin, "slack", key="team"), Hook(guarded.admin, "github", key="team")
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert slack.send(type="url_verification", challenge="abc").json() == {"challenge": "abc"}
    assert github.send(headers={"X-GitHub-Event": "ping"}).is_success
    assert [each.listed()[0].outcome for each in (slack, github)] == ["IGNORED"] * 2

    assert slack.send("team=T1&text=a+b", headers=form).is_success
    assert github.send(urlencode({"payload": '{"team": "T2"}'}), headers=form).is_success
    assert [each.key for hook in (slack, github) for each in hook.runs()] == ["T1", "T2"]


def test_a_plain_hmac_takes_headers_of_any_name_and_otherwise_knows_a_repeat_by_its_body(guarded):
    hook = Hook(guarded.admin, "hmac", signature_header="X-Hub-Signature-256", id_header="X-Event")
    hook._sign = by_github
    assert [hook.send("1").json()["duplicate"] for _ in range(2)] == [False, True]
    assert not hook.send("1", headers={"X-Event": "new"}).json()["duplicate"]


def test_the_list_is_bounded_and_refusals_push_no_delivery_out(guarded):
    hook = Hook(guarded.admin)
    hook.send()
    for _ in range(110):
        guarded.post(hook.url)
    assert [each.outcome for each in hook.listed()] == ["REFUSED"] * 100 + ["ACCEPTED"]

    guarded.admin.webhooks.delete(hook.name)
    assert hook.send().status_code == 404
    with pytest.raises(NotFound):
        hook.listed()


def test_no_view_has_the_secret_and_a_webhook_belongs_to_its_application(guarded, guarded_server):
    hook = Hook(guarded.admin)
    replies = [hook.send(secret="whsec_b3RoZXI=").text, guarded_server.output]
    replies.append(
        guarded.post("/perdure.v1.WebService/ListWebhooks", json={}, headers=guarded.as_role("admin")).text
    )
    assert hook.name in replies[-1]
    shown = [
        *replies,
        repr(guarded.admin.webhooks.get(hook.name)),
        repr(Webhook("a", verify="hmac", secret=SECRET, start="a")),
    ]
    assert not any(SECRET[6:] in each for each in shown)

    hook.url = hook.url.replace("/shop/", "/other/")
    assert (hook.send().status_code, guarded.get(hook.url).status_code) == (404, 405)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"verify": "Stripe"}, "verify must be one of standard, stripe"),
        ({"secret": " "}, "secret must not be blank"),
        ({"secret": None}, "secret must be a string, not NoneType"),
        ({"verify": "standard", "secret": "not base64!"}, "the secret must be base64"),
        ({"name": "a/b"}, "only letters, digits, - and _"),
        ({"key": "$.data[0]"}, "key must be dotted"),
        ({"signal": "paid"}, "signal needs a key"),
        ({"id_header": "X-Id"}, "id_header goes only with verify='hmac'"),
    ],
    ids=range(8),
)
def test_a_bad_definition_is_refused_by_name(guarded, options, message):
    with pytest.raises(InvalidRequest, match=message):
        guarded.admin.webhooks.put(
            Webhook(**{"name": "bad", "verify": "stripe", "secret": "s", "start": "x"} | options)
        )

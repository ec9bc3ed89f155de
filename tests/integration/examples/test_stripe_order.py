import json
import re
import sys
from datetime import timedelta

import httpx
import pytest
import stripe

from examples import stripe_order as shop
from lib.environment import ROOT
from lib.processes import Process, Server, Worker
from perdure import StageStatus
from perdure.testing import Environment
from tests.support.cluster import stage_when

SECRET = "whsec_only_for_this_test"


def deliver(url, event_id, kind="succeeded", secret=SECRET):
    payment = {"id": "pi_1", "object": "payment_intent", "amount": 4_900, "currency": "eur"}
    event = {"id": event_id, "object": "event", "type": f"payment_intent.{kind}", "data": {"object": payment}}
    body = json.dumps(event, indent=2)
    signature = stripe.WebhookSignature.generate_signature_header(body, secret)
    headers = {"Content-Type": "application/json; charset=utf-8", "Stripe-Signature": signature}
    return httpx.post(url, content=body, headers=headers, timeout=60, trust_env=False)


@pytest.fixture
def env(monkeypatch):
    monkeypatch.setattr(shop, "shipped", set())
    monkeypatch.setattr(shop, "refunded", set())
    with Environment(shop.app) as env:
        yield env


@pytest.fixture
def url(env):
    return shop.put_webhook(env.client, SECRET)


def run_of(env, response):
    return env.client.get_run(response.raise_for_status().json()["run_id"])


def test_only_a_signed_payment_ships_the_order_and_its_repeat_does_nothing(env, url):
    run = shop.open_order(env.client, "order-42", "pi_1")
    assert deliver(url, "evt_forged", secret="whsec_another").status_code == 401
    assert run_of(env, deliver(url, "evt_declined", "payment_failed")).id == run.id
    env.advance(timedelta(hours=23))
    assert shop.shipped == set()

    assert deliver(url, "evt_paid").json() == {"run_id": run.id, "duplicate": False}
    assert run.result() == "shipped"
    assert deliver(url, "evt_paid").json() == {"run_id": run.id, "duplicate": True}
    assert (shop.shipped, shop.refunded) == ({"order-42"}, set())
    assert [each.id for each in env.client.runs()] == [run.id]


def test_a_payment_for_an_expired_order_is_refunded_once_a_person_agrees(env, url):
    run = shop.open_order(env.client, "order-42", "pi_1")
    env.advance(timedelta(hours=25))
    assert run.result() == "expired"

    late = run_of(env, deliver(url, "evt_late"))
    question = stage_when(late, "refund?", StageStatus.WAITING_FOR_APPROVAL)
    assert (question.approval_message, shop.refunded) == ("No order is open for pi_1. Refund it?", set())
    late.approve("refund?")

    assert late.result() == "refunded"
    assert (shop.shipped, shop.refunded, late.view().successor) == (set(), {"pi_1"}, None)


def test_a_second_event_for_a_shipped_order_is_not_refunded_by_itself(env, url):
    run = shop.open_order(env.client, "order-42", "pi_1")
    deliver(url, "evt_paid")
    assert run.result() == "shipped"

    second = run_of(env, deliver(url, "evt_paid_again"))
    stage_when(second, "refund?", StageStatus.WAITING_FOR_APPROVAL)
    second.reject("refund?", "It was shipped.")
    assert (second.result(), shop.refunded) == ("kept", set())


def test_a_second_event_for_an_open_order_ships_nothing_more_and_is_left_to_a_person(env, url):
    run = shop.open_order(env.client, "order-42", "pi_1")
    run.pause()
    assert [run_of(env, deliver(url, each)).id for each in ("evt_paid", "evt_paid_again")] == [run.id] * 2
    run.resume()

    assert run.result() == "shipped"
    stage_when(env.client.get_run(run.view().successor), "refund?", StageStatus.WAITING_FOR_APPROVAL)
    assert (shop.shipped, shop.refunded) == ({"order-42"}, set())


def test_another_kind_of_event_for_no_open_order_is_ignored(env, url):
    run = run_of(env, deliver(url, "evt_created", "created"))
    assert (run.result(), run.view().successor) == ("ignored", None)


@pytest.mark.slow
def test_it_runs_as_a_program(tmp_path):
    folder = ROOT / "examples"
    with (
        Server(f"sqlite:///{tmp_path}/perdure.db") as server,
        Process(
            *(sys.executable, folder / "stripe_order.py", "order-42", "pi_1"),
            env={"PERDURE_ADDRESS": server.address, "STRIPE_WEBHOOK_SECRET": SECRET},
        ) as program,
        Worker("stripe_order:app", server.address, cwd=folder),
    ):
        program.wait_for_output("/payments\n")
        assert deliver(re.search(r"http://\S+", program.output)[0], "evt_paid").status_code == 200
        assert (program.wait(), program.output.splitlines()[-1]) == (0, "order-42: shipped")

import hmac
import json
import re
import sqlite3
import sys
from contextlib import closing

import httpx
import pytest

from lib.environment import ROOT
from lib.processes import Process, Server, wait_until
from perdure import Client

pytestmark = pytest.mark.slow

SECRET = "only-for-this-test"


@pytest.fixture
def client(tmp_path):
    with Server(f"sqlite:///{tmp_path}/perdure.db") as server, Client(server.address) as client:
        yield client


@pytest.fixture
def service(client, tmp_path):
    command = sys.executable, "-m", "uvicorn", "web_service:api", "--app-dir", ROOT / "examples", "--port", 0
    env = {"PERDURE_ADDRESS": client.address, "WEBHOOK_SECRET": SECRET, "DATABASE_URL": "sqlite:///shop.db"}
    with Process(*command, env=env, cwd=tmp_path) as service:
        yield service


def post(service, path, payload, secret=SECRET):
    service.wait_for_output("Uvicorn running on")
    [url] = re.findall(r"http://127\.0\.0\.1:\d+", service.output)

    body = json.dumps(payload).encode()
    signature = hmac.new(secret.encode(), body, "sha256").hexdigest()
    headers = {"content-type": "application/json", "x-signature": signature}
    return httpx.post(url + path, content=body, headers=headers, timeout=60, trust_env=False)


def pay(service, event_id, cents, **options):
    payment = {"event_id": event_id, "invoice_id": "42", "cents": cents}
    return post(service, "/webhooks/payment", payment, **options)


def booked(folder):
    with closing(sqlite3.connect(folder / "shop.db")) as db:
        return db.execute("SELECT id, paid FROM invoices").fetchall()


def run_of(client, response):
    return wait_until(lambda: client.find_run(response.json()["run"]), "the invoice's run")


def test_a_webhook_sent_twice_is_booked_once_even_across_a_restart(service, client, tmp_path):
    run = run_of(client, post(service, "/invoices", {"id": "42", "cents": 1_000}))
    wait_until(lambda: "payment" in run.view().stages, "the invoice to wait")

    assert pay(service, "event-1", 600).json() == {"event": "accepted"}
    assert pay(service, "event-1", 600).json() == {"event": "duplicate"}

    service.stop()
    assert "Application shutdown complete" in service.output
    assert "Traceback" not in service.output
    service.start()

    assert pay(service, "event-1", 600).json() == {"event": "duplicate"}
    assert pay(service, "event-2", 400).is_success
    assert run.result(60) == 1_000
    assert pay(service, "event-2", 400).json() == {"event": "duplicate"}
    assert booked(tmp_path) == [("42", 1_000)]


def test_what_does_not_fit_an_open_invoice_is_refused(service, client, tmp_path):
    assert pay(service, "too-early", 5).status_code == 404

    opened, again, changed = [post(service, "/invoices", {"id": "42", "cents": cents}) for cents in (5, 5, 6)]
    assert (again.json(), changed.status_code) == (opened.json(), 409)

    assert pay(service, "wrongly-signed", 7, secret="another").status_code == 401
    assert pay(service, "negative", -5).status_code == 422
    assert pay(service, "in-full", 5).is_success
    assert run_of(client, opened).result(60) == 5

    assert pay(service, "too-late", 5).status_code == 409
    assert booked(tmp_path) == [("42", 5)]

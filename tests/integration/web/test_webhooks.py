"""What the pages of webhooks hold."""

import hmac
import re

import httpx

from perdure import Webhook
from tests.support.web import get

SECRET = "hunter2-hunter2"


def deliver(webhook, delivery_id, secret=SECRET):
    headers = {
        "X-Signature": hmac.digest(secret.encode(), b"{}", "sha256").hex(),
        "X-Delivery-Id": delivery_id,
    }
    return httpx.post(webhook.url, content=b"{}", headers=headers, trust_env=False).json()


def test_webhooks_are_listed_with_their_deliveries_and_refusals_and_no_secret(own_cluster):
    cluster = own_cluster()
    server, webhooks = cluster.server, cluster.client.webhooks
    assert "No webhooks" in get(server, "/webhooks").text

    webhook = webhooks.put(Webhook("pushes", verify="hmac", secret=SECRET, start="build"))
    assert "No requests yet" in get(server, "/webhooks").text
    runs = [deliver(webhook, f"<b>{number}")["run_id"] for number in (0, 1, 2, 3, 3)]
    for _ in range(4):
        deliver(webhook, "forged", "wrong")

    listed = get(server, "/webhooks")
    whole = get(server, listed.link(">All deliveries"))
    for page, shown, refusals in ((listed, runs[2:], 3), (whole, runs, 4)):
        assert re.findall('href="/runs/([0-9a-f]+)"', page.html) == shown[::-1]
        assert page.text.count("Refused") == refusals
        assert webhooks.deliveries("pushes")[0].reason[1:] in page.text
        assert f"POST {webhook.url}" in page.text
        assert f"Duplicate <b>3 {runs[3]}" in page.text
        assert SECRET not in page.html
    assert sorted(get(server, listed.link(">Its runs")).run_ids) == sorted(runs[:4])
    assert get(server, "/webhook", name="other").status == 404

    for number in range(20):
        webhooks.put(Webhook(f"hook-{number}", verify="github", secret=SECRET, start="build"))
    first = get(server, "/webhooks")
    second = get(server, first.link('rel="next"'))
    assert (first.text.count("POST"), second.text.count("POST"), webhook.url in second.text) == (20, 1, True)

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urldefrag, urlencode

import pytest
from playwright.sync_api import expect

from perdure import Client, Context, Failure, Pipeline, Policy, Stage, Webhook
from tests.integration.browser.balancer import also_on_two_servers
from tests.integration.web.test_webhooks import deliver

pytestmark = pytest.mark.slow

MARKUP = """"'></title></pre></textarea></svg><img class=injected src=x onerror=alert(1)>{{7*7}}&amp;"""
SECRET = "hunter2-hunter2"


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Sign in").click()


@also_on_two_servers
def test_signing_in_leads_on_to_the_page_and_lasts_until_the_key_is_revoked(site, open_page):
    run = site.start(Pipeline("p").approval("ok"))
    with Client(site.address, api_key=site.client.keys.create("admin").key) as admin:
        operator, worker = admin.keys.create("operator"), admin.keys.create("worker")
        page = open_page(expecting=[403])
        page.goto(f"/runs/{run.id}")

        for key, refusal in (("pdk_wrong", "not one of this server's"), (worker.key, "this one is worker")):
            sign_in(page, key)
            expect(page.get_by_role("alert")).to_contain_text(refusal)
        sign_in(page, operator.key)
        page.get_by_role("button", name="Approve").click()
        expect(page.locator("h1 .badge")).to_have_text("Completed")

        page.get_by_role("button", name="Sign out").click()
        page.goto("/workers")
        sign_in(page, operator.key)
        expect(page.locator("h1")).to_have_text("Workers")
        assert page.evaluate("document.cookie") == ""

        admin.keys.revoke(operator.id)
        expect(page.locator("h1")).to_have_text("Sign in")


def test_a_viewer_is_offered_no_action_and_is_refused_one(site, open_page):
    run = site.start(Pipeline("p").approval("ok"))
    with Client(site.address, api_key=site.client.keys.create("admin").key) as admin:
        page = open_page(expecting=[403])
        sign_in(page, admin.keys.create("viewer").key)
        page.get_by_role("link", name="p", exact=True).click()
        expect(page.locator("#why")).to_contain_text("waiting for approval")
        expect(page.locator("main").locator("button, .button")).to_have_count(0)

        page.evaluate(
            """action => document.body
                .appendChild(Object.assign(document.createElement("form"), {action, method: "post"})).submit()""",
            f"/runs/{run.id}/approve?stage=0",
        )
        expect(page.get_by_role("alert")).to_contain_text("needs a key with the role operator or admin")
        assert admin.get_run(run.id).view().status == "RUNNING"


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"], ids=["another port", "another site"])
def test_a_form_on_another_origin_changes_nothing(site, open_page, host):
    run = site.start(Pipeline("p").approval("ok"))
    form = f'<form method="post" action="{site.server.url}/runs/{run.id}/cancel"><button>Win</button></form>'

    class Elsewhere(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(f"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n{form}".encode())

    with HTTPServer(("127.0.0.1", 0), Elsewhere) as elsewhere:
        threading.Thread(target=elsewhere.serve_forever, daemon=True).start()
        page = open_page(expecting=[403])
        page.goto(f"http://{host}:{elsewhere.server_port}/")
        page.get_by_role("button", name="Win").click()
        expect(page.get_by_role("alert")).to_contain_text("not sent from the dashboard itself")
        elsewhere.shutdown()
    assert run.view().status == "RUNNING"


def test_a_foreign_name_that_points_at_loopback_shows_nothing(site, open_page):
    site.start(Pipeline("private").approval("ok"))
    page = open_page(expecting=[403])

    assert page.goto(site.server.url.replace("127.0.0.1", "rebound.test")).status == 403
    assert "private" not in page.content()


def test_markup_stays_text_and_secrets_stay_masked_on_every_page_at_phone_width(site, open_page):
    text, long = f"{MARKUP} {SECRET}", MARKUP + "W" * 150

    @site.handler(name=MARKUP)
    def fail(given: dict, ctx: Context):
        ctx.values[MARKUP] = {MARKUP: text}
        ctx.log.error(text + "\x1b[2J\u202e")
        ctx.emit(text + "\u202e" + long, stream=MARKUP)
        ctx.emit(given, stream=MARKUP)
        ctx.save_progress(given)
        raise Failure(text, code=MARKUP, details={MARKUP: text})

    labels = {MARKUP.replace("=", ""): MARKUP}
    failing = Pipeline(long, labels=labels, secrets={"s": SECRET}).stage(
        long, fail, {MARKUP: text}, labels=labels
    )
    waiting = Pipeline(MARKUP, secrets={"s": SECRET}).add(
        Stage.approval(MARKUP, message=text, depends_on=[]),
        Stage.approval(MARKUP + "2", depends_on=[]),
        Stage.wait_for_signal(MARKUP + "3", depends_on=[]),
        Stage(MARKUP + "4", MARKUP + "unserved", depends_on=[]),
    )
    site.serve(worker_id=MARKUP)
    site.client.start(failing, idempotency_key=MARKUP).wait(60)
    run = site.client.start(waiting)
    run.approve(MARKUP + "2", by=MARKUP, comment=text)
    run.signal(MARKUP, text, id=MARKUP)
    site.client.schedules.put(MARKUP, waiting, every=86400)
    site.client.schedules.trigger(MARKUP)
    site.client.policies.put(Policy(MARKUP, handler=MARKUP, pipeline=MARKUP, concurrency=1, per_label=MARKUP))
    site.client.log(MARKUP, labels=labels)
    webhook = site.client.webhooks.put(
        Webhook("W" * 100, verify="hmac", secret=SECRET, start=long, key=MARKUP)
    )
    deliver(webhook, MARKUP, SECRET)

    page = open_page(viewport={"width": 360, "height": 700})
    root = site.server.url
    search = urlencode({"q": MARKUP[:30], "name": MARKUP})
    seen, unseen = set(), {f"{root}/", f"{root}/waiting", f"{root}/?{search}"}
    with_markup = 0
    while unseen:
        seen.add(url := unseen.pop())
        assert page.goto(url).status == 200, url
        content = page.content()
        assert (SECRET in content, "\u202e" in content, page.locator(".injected").count()) == (
            False,
            False,
            0,
        ), url
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, url
        with_markup += MARKUP in page.locator("body").inner_text()

        links = page.eval_on_selector_all(
            "a", "all => all.map(a => new URL(a.getAttribute('href'), location).href)"
        )
        unseen |= {urldefrag(each).url for each in links} - seen

    assert all(url.startswith(root) for url in seen)
    assert with_markup > 40

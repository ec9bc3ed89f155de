"""A browser whose requests go to two servers in turn, which share a PostgreSQL database."""

import pytest
from playwright.sync_api import expect

from perdure import Client, Pipeline
from tests.integration.browser.balancer import on_two_servers
from tests.integration.browser.test_actions import press
from tests.integration.browser.test_safety import sign_in

pytestmark = [pytest.mark.slow, on_two_servers]


def test_a_session_that_began_on_one_server_is_ended_on_the_other_for_every_tab(site, open_page):
    run, key = site.start(Pipeline("p").approval("ok")), site.client.keys.create("admin").key
    # With no live updates, the second tab stays as it is, and only the test's own steps navigate.
    page, server_of = open_page(java_script_enabled=False), site.balancer.server_of
    sign_in(page, key)
    expect(page.locator(".who")).to_contain_text("admin")
    cookies = page.context.cookies()

    stale = page.context.new_page()
    stale.goto(f"/runs/{run.id}")
    press(page, "Sign out")
    expect(page.locator("h1")).to_have_text("Sign in")
    assert server_of("POST", "/sign-in") is not server_of("POST", "/sign-out")

    # Someone who has copied the cookie gets nothing from either server.
    page.context.add_cookies(cookies)
    page.goto("/workers")
    expect(page.get_by_role("alert")).to_contain_text("session has ended")
    assert server_of("GET", "/workers") is not server_of("GET", "/sign-in")

    press(stale, "Approve")
    expect(stale.get_by_role("status")).to_contain_text("nothing was done")
    sign_in(stale, key)
    expect(stale.locator("#why")).to_contain_text("waiting for approval")
    with Client(site.address, api_key=key) as admin:
        assert admin.get_run(run.id).view().status == "RUNNING"


def test_runs_that_one_server_counted_are_cancelled_by_the_other_unless_they_have_changed(site, open_page):
    ended, cancelled, unticked, elsewhere = (
        site.start(Pipeline("p", labels={"shop": shop}).approval("ok")) for shop in ("eu", "eu", "eu", "us")
    )
    page, server_of = open_page(expecting=[400]), site.balancer.server_of
    page.get_by_label("Label").fill(" shop = eu ")
    page.get_by_label("From (UTC)").fill("last week")
    press(page, "Filter")
    expect(page.get_by_role("alert")).to_contain_text("must be a time")
    page.get_by_label("From (UTC)").fill("2020-01-02")
    press(page, "Filter")
    expect(page.locator("tbody tr")).to_have_count(3)

    for run in (ended, cancelled):
        page.get_by_label(f"Select run {run.id}").check()
    press(page, "Cancel selected…")
    expect(page.locator("h1")).to_have_text("Cancel 2 runs?")
    ended.approve("ok")
    press(page, "Cancel 2 runs")

    expect(page.locator("h1")).to_have_text("Cancelled 1 run")
    expect(page.locator(".values dt")).to_have_text([ended.id])
    assert server_of("GET", "/all/cancel") is not server_of("POST", "/all/cancel")
    press(page, "Back to the list")
    expect(page.locator("tbody .badge")).to_have_text(["Running", "Cancelled", "Completed"])
    assert [run.view().status for run in (unticked, elsewhere)] == ["RUNNING", "RUNNING"]

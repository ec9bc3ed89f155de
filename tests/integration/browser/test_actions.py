import pytest
from playwright.sync_api import expect

from perdure import Context, Failure, Pipeline, Retry, workflow
from tests.integration.browser.balancer import also_on_two_servers
from tests.support.cluster import stage_when, statuses

pytestmark = pytest.mark.slow


def press(page, name):
    page.get_by_role("button", name=name, exact=True).or_(
        page.get_by_role("link", name=name, exact=True)
    ).click()


def test_someone_on_call_finds_why_order_42_is_stuck_and_mends_it(site, page):
    bank = {"is_up": False}

    @site.handler(retry=Retry(1, interval=0.01))
    def charge(ctx: Context):
        ctx.log.warning("calling the bank")
        if not bank["is_up"]:
            raise ConnectionError("the bank is down")
        return "paid"

    order = Pipeline("order").stage("charge", charge).approval("review", message="Ship to a new address?")
    run = site.start(order, idempotency_key="order-42")
    site.client.start(Pipeline("other").sleep("nap", 600), idempotency_key="order-7")
    run.wait(60)

    page.keyboard.press("/")
    page.keyboard.type("42")
    page.keyboard.press("Enter")
    expect(page.locator("tbody tr")).to_have_count(1)
    press(page, "order order-42")
    expect(page.locator("#why")).to_have_text("Stage 'charge' failed with TRANSPORT_UNAVAILABLE")
    page.get_by_text("Traceback", exact=True).click()
    expect(page.get_by_text('raise ConnectionError("the bank is down")')).to_be_visible()
    expect(page.get_by_text("calling the bank")).to_have_count(2)

    bank["is_up"] = True
    press(page, "Rerun what failed…")
    expect(page.locator(".names li")).to_have_text(["charge", "review"])
    assert run.view().status == "FAILED"
    press(page, "Rerun")

    expect(page.locator("#why")).to_contain_text("waiting for approval: Ship to a new address?")
    page.get_by_label("Your name").fill("on call")
    page.get_by_label("Comment").fill("looks right")
    press(page, "Approve")
    expect(page.locator("h1 .badge")).to_have_text("Completed")
    decision = run.view().stages["review"].decision
    assert (decision.by, decision.comment) == ("on call", "looks right")


def test_rejecting_needs_a_reason_and_enter_decides_nothing(site, page):
    run = site.start(Pipeline("p").approval("review"))
    page.goto(f"/runs/{run.id}")

    press(page, "Reject")
    expect(page.locator("input[name=note]:invalid")).to_be_focused()
    page.keyboard.type("too dear")
    page.keyboard.press("Enter")
    press(page, "Reject")

    expect(page.get_by_role("status")).to_have_text("Rejected.")
    assert run.view().stages["review"].decision.reason == "too dear"


def test_a_signal_that_is_refused_keeps_what_was_typed(site, open_page):
    run = site.start(Pipeline("p").wait_for_signal("wait", signal="payment"))
    page = open_page(expecting=[400])
    page.goto(f"/runs/{run.id}")

    press(page, "Send the signal…")
    page.get_by_label("Payload").fill("{paid: true}")
    press(page, "Send")
    expect(page.get_by_role("alert")).to_contain_text("not valid JSON")
    expect(page.get_by_label("Payload")).to_have_value("{paid: true}")

    page.get_by_label("Payload").fill('{\n"cents": 123456789012345678901234567890}')
    press(page, "Send")
    expect(page.get_by_role("status")).to_have_text("The signal was delivered.")
    expect(page.get_by_role("region", name="Signals")).to_contain_text(
        '"cents": 123456789012345678901234567890'
    )
    assert run.result(60) == {"cents": 123456789012345678901234567890}


def test_a_run_is_paused_resumed_skipped_through_and_cancelled(site, page):
    run = site.start(Pipeline("p").stage("a", "nobody").sleep("nap", 600))
    page.goto(f"/runs/{run.id}")
    expect(page.locator("#why")).to_contain_text("no worker serves handler 'nobody'")

    for button, status in (("Pause", "PAUSED"), ("Resume", "RUNNING")):
        press(page, button)
        expect(page.locator("h1 .badge")).to_have_text(status.capitalize())
        assert run.view().status == status

    page.locator("#node-0").click()
    press(page, "Skip…")
    press(page, "Skip")
    expect(page.locator("#why")).to_contain_text("sleeping until")

    press(page, "Cancel…")
    press(page, "Cancel the run")
    expect(page.locator("h1 .badge")).to_have_text("Cancelled")
    assert statuses(run.view()) == {"a": "SKIPPED", "nap": "CANCELLED"}


def test_rerunning_a_workflow_that_compensated_takes_force(site, page):
    @site.handler
    def ship(ctx: Context):
        if ctx.attempt == 1:
            raise Failure("no van")

    @site.handler
    def release():
        pass

    @site.app.workflow
    async def checkout():
        try:
            await ship()
        except Failure:
            await release()
            raise
        await workflow.approval("done")

    run = site.start(checkout)
    run.wait(60)
    page.goto(f"/runs/{run.id}")
    expect(page.locator(".timeline .depth-1 a")).to_have_text(["ship", "release"])

    press(page, "Rerun what failed…")
    expect(page.locator(".notice")).to_contain_text(["perhaps to compensate", "repeats work"])
    expect(page.locator(".names")).to_have_text(["release", "ship", "checkout", "release"])
    page.get_by_label("Force").check()
    press(page, "Rerun")
    stage_when(run, "done", "WAITING_FOR_APPROVAL")
    expect(page.get_by_role("button", name="Approve")).to_be_visible()


@also_on_two_servers
def test_a_group_of_failures_is_rerun_and_a_filtered_list_is_cancelled(site, page):
    @site.handler
    def send(code: str, ctx: Context):
        if ctx.attempt == 1:
            raise Failure("no", code=code)

    busy, bad = [site.start(send, "BUSY") for _ in range(3)], site.start(send, "BAD")
    naps = {shop: site.start(Pipeline("nap", labels={"shop": shop}).sleep("z", 600)) for shop in ("eu", "us")}

    press(page, "3 runs failed in send with BUSY at test_actions.py:send")
    press(page, "Rerun all…")
    press(page, "Rerun 3 runs")
    expect(page.locator("h1")).to_have_text("Reran 3 runs")
    assert [run.wait(60).status for run in (*busy, bad)] == ["COMPLETED"] * 3 + ["FAILED"]

    press(page, "All runs")
    page.get_by_label("Label").fill("shop=eu")
    press(page, "Filter")
    expect(page).to_have_url("/?label=shop%3Deu")
    press(page, "Cancel all…")
    page.get_by_role("button", name="Cancel 1 run").wait_for()
    uncounted = site.start(Pipeline("nap", labels={"shop": "eu"}).sleep("z", 600))
    press(page, "Cancel 1 run")
    expect(page.locator("h1")).to_have_text("Cancelled 1 run")
    assert [run.view().status for run in (*naps.values(), uncounted)] == ["CANCELLED", "RUNNING", "RUNNING"]


def test_a_schedule_is_paused_resumed_and_triggered(site, page):
    site.client.schedules.put("a/b?c", Pipeline("report").sleep("z", 0), cron="30 2 29 2 *")
    press(page, "Schedules")
    press(page, "a/b?c")
    expect(page.get_by_role("region", name="Upcoming").locator("tr")).to_have_count(5)

    press(page, "Pause")
    expect(page.locator("h1 .badge")).to_have_text("Paused")
    assert site.client.schedules.get("a/b?c").paused
    press(page, "Resume")
    press(page, "Trigger now")

    expect(page.get_by_role("status")).to_have_text("The schedule started this run.")
    press(page, "a/b?c")
    (run,) = site.client.runs(schedule="a/b?c")
    expect(page.get_by_role("region", name="Past ticks")).to_contain_text(run.id)
    assert not site.client.schedules.get("a/b?c").paused

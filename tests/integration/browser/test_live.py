import pytest
from playwright.sync_api import expect

from perdure import Pipeline, Policy, Retry
from tests.integration.browser.balancer import also_on_two_servers

pytestmark = pytest.mark.slow


def test_the_list_follows_runs_as_they_start_and_end(site, page):
    expect(page.get_by_text("No runs yet")).to_be_visible()

    first = site.start(Pipeline("first").approval("ok"))
    expect(page.locator(".attention")).to_contain_text("first awaits approval")
    page.get_by_role("link", name="first", exact=True).focus()

    site.start(Pipeline("second").stage("a", "nobody"))
    first.approve("ok")
    expect(page.locator("tbody .badge")).to_have_text(["Running", "Completed"])
    expect(page.locator(".attention li")).to_contain_text(["No worker serves nobody"])
    expect(page.locator(".totals dd").first).to_have_text("1")
    expect(page.get_by_role("link", name="first", exact=True)).to_be_focused()


def test_updates_leave_what_is_being_typed_or_read_alone(site, page):
    run = site.start(Pipeline("p").stage("a", "h", retry=None).approval("review", depends_on=[]))
    site.raw.report(site.raw.lease(), failure={"message": "broke", "traceback": "line 7"})
    page.goto(f"/runs/{run.id}")
    page.get_by_text("Traceback", exact=True).click()
    page.get_by_label("Comment").fill("half a sen")

    run.signal("news")
    expect(page.get_by_role("region", name="Signals")).to_contain_text("news")
    page.keyboard.type("tence")
    expect(page.get_by_label("Comment")).to_have_value("half a sentence")
    expect(page.get_by_text("line 7")).to_be_visible()


def test_a_stream_grows_on_its_page_stays_at_its_end_and_loses_what_is_withdrawn(site, page):
    run = site.start(Pipeline("p").stage("a", "h", retry=Retry(1, 0.001)))
    page.goto(f"/runs/{run.id}")
    stream, task = page.locator("#stream"), site.raw.lease()

    site.raw.heartbeat(task, chunks=[{"value_json": r'"line\n"'}] * 100)
    expect(stream).to_contain_text("line")
    site.raw.heartbeat(task, chunks=[{"value_json": "7"}])
    expect(stream.locator("code")).to_be_in_viewport()

    site.raw.fail(task, retryable=True)
    site.raw.succeed(site.raw.lease(), notes={"chunks": [{"value_json": '"afresh"'}]})
    expect(stream.locator("dd")).to_have_text("afresh")


def test_a_page_says_when_the_server_is_gone(site, browser):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(site.server.url)
        expect(page.locator("#live")).to_have_text("Live")
        site.server.kill()
        expect(page.locator("#live")).to_have_text("Offline")


def test_the_chosen_theme_is_kept(open_page):
    page = open_page(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(14, 17, 23)")

    page.get_by_role("button", name="Switch between light and dark").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")


def test_an_approval_takes_only_the_keyboard(site, page):
    run = site.start(Pipeline("p").approval("ok"))
    page.reload()

    def tab_to(text):
        for _ in range(30):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.innerText").startswith(text):
                return page.keyboard.press("Enter")
        pytest.fail(f"Tab does not reach {text!r}")

    tab_to("p awaits approval")
    page.wait_for_url(f"**/runs/{run.id}")
    tab_to("Approve")
    expect(page.get_by_role("status")).to_have_text("Approved.")
    assert run.wait(60).status == "COMPLETED"


def test_selecting_text_holds_the_updates_and_says_so(site, page):
    run = site.start(Pipeline("p").sleep("nap", 600))
    page.goto(f"/runs/{run.id}")
    page.locator(".facts .id").dblclick()
    expect(page.locator("#live")).to_have_text("Paused")

    run.cancel()
    page.locator("#live").click()
    expect(page.locator("h1 .badge")).to_have_text("Cancelled")


@also_on_two_servers
def test_filtering_again_keeps_what_came_in_the_url(page):
    page.goto("/?status=failed&status=CANCELLED&from=2030-01-02&to=2030-01-03T10:00:05%2B01:00")
    page.get_by_role("button", name="Filter").click()
    expect(page).to_have_url(
        "/?status=FAILED%2CCANCELLED&from=2030-01-02&to=2030-01-03T10%3A00%3A05%2B01%3A00"
    )


def test_the_focus_stays_on_its_link_when_rows_without_ids_move(site, page):
    site.client.schedules.put("nightly", Pipeline("p").sleep("z", 600), every=86400, overlap="allow")
    first = site.client.schedules.trigger("nightly")
    page.goto("/schedule?name=nightly")
    page.get_by_role("link", name=first.id).focus()

    second = site.client.schedules.trigger("nightly")
    expect(page.get_by_role("link", name=second.id)).to_be_visible()
    expect(page.get_by_role("link", name=first.id)).to_be_focused()


def test_the_focus_stays_in_a_row_that_another_overtakes(site, page):
    site.client.policies.put(Policy("one", handler="a", concurrency=1))
    site.client.start_many([Pipeline("p").stage("s", "a")] * 2)
    site.raw.lease("a")
    site.start("b")
    page.goto("/workers")
    page.locator("#route-a a").focus()

    site.start("b")
    expect(page.locator("[id^=route-] code")).to_have_text(["b", "a"])
    expect(page.locator("#route-a a")).to_be_focused()


def test_many_labels_leave_a_log_line_most_of_its_width(site, page):
    labels = {f"label-{number}": "a-long-value" for number in range(20)}
    site.client.log("hello " * 40, labels=labels)
    page.goto("/logs")

    line, tags = (page.locator(f".log .{part}").bounding_box() for part in ("line", "tags"))
    assert line["width"] > tags["width"]


def test_new_runs_do_not_push_a_ticked_run_off_the_list(site, page):
    nap = Pipeline("p").sleep("nap", 600)
    box = page.get_by_label(f"Select run {site.start(nap).id}")
    box.check()
    expect(page.locator("#live")).to_have_text("Paused")

    site.client.start_many([nap] * 25)
    # The page asks for a second update only after it has dealt with the first.
    for _ in range(2):
        page.wait_for_event("request", lambda request: request.resource_type == "fetch")
    expect(box).to_be_checked()

    page.locator("#live").click()
    expect(page.locator("tbody tr")).to_have_count(25)

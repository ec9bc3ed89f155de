"""Every filter that the list shows applies, to the list and to what "Cancel all" acts on."""

import html
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest

from lib.processes import wait_until
from perdure import App, Failure, Pipeline, StageStatus, workflow
from tests.support.cluster import check_while_stalled, on_sqlite, stage_when
from tests.support.web import get, post


@pytest.fixture
def name():
    return uuid4().hex


def start(cluster, name, **options):
    return cluster.client.start(Pipeline(name).stage("s", "unserved"), **options)


def counted(server, **filters):
    ids = re.search('name="ids" value="(.*?)"', get(server, "/all/cancel", **filters).html)[1]
    return [each.partition("@")[0] for each in ids.split()]


def test_a_date_alone_stands_for_its_whole_day_and_input_is_trimmed(cluster, name):
    run, server = start(cluster, name, labels={"shop": "eu"}, key="k-1"), cluster.server
    today = run.view().created_at.astimezone(UTC).date()
    typed = {
        "name": f" {name} ",
        "label": " shop = eu ",
        "key": "k-1 ",
        "from": f" {today}",
        "to": f"{today} ",
    }
    assert get(server, "/", **typed).run_ids == counted(server, **typed) == [run.id]

    for other_day in ({"from": f"{today + timedelta(1)}"}, {"to": f"{today - timedelta(1)} 23:59"}):
        assert get(server, "/", **typed | other_day).run_ids == counted(server, **typed | other_day) == []


@pytest.mark.parametrize(
    ("field", "typed", "words"),
    [
        ("label", ["shop=eu", "shop=us"], "both shop=eu and shop=us"),
        ("label", "shop", "key=value"),
        ("from", "last tuesday", "must be a time"),
        ("key", ["a", "b"], "both &#39;a&#39; and &#39;b&#39;"),
    ],
)
def test_a_mistake_is_shown_beside_its_field_and_nothing_is_acted_on(cluster, name, field, typed, words):
    start(cluster, name, labels={"shop": "us"}, key="b")
    page = get(cluster.server, "/", name=name, **{field: typed})

    assert (page.status, page.run_ids) == (400, [])
    assert words in re.search(f'<input name="{field}"[^>]*>(.*?)</label>', page.html)[1]
    assert f'name="name" value="{name}"' in page.html
    assert get(cluster.server, "/all/cancel", name=name, **{field: typed}).status == 400


def test_only_the_selected_runs_are_acted_on(cluster, name):
    runs = [start(cluster, name) for _ in range(3)]
    runs[2].cancel()
    assert counted(cluster.server, selected="yes", id=[runs[0].id, runs[2].id, runs[1].id[:-1]]) == [
        runs[0].id
    ]
    assert counted(cluster.server, selected="yes") == []


def test_a_stalled_run_has_a_badge_a_filter_and_its_reason_on_the_front_page(cluster, name):
    app = App()

    @app.workflow(name=name, on_error="stall")
    async def broken() -> None:
        raise KeyError("a typo")

    cluster.serve(app)
    stalled, other = cluster.client.start(broken), start(cluster, name)

    def check():
        page = get(cluster.server, "/", name=name, stalled="yes")
        assert (page.run_ids, 'class="badge STALLED"' in page.html) == ([stalled.id], True)
        assert "a typo" in get(cluster.server, "/").text.partition("Filter")[0]

    check_while_stalled(stalled, name, check)
    assert get(cluster.server, "/", name=name).run_ids == [other.id, stalled.id]


def test_a_stall_is_dated_from_its_first_turn_that_stalled(cluster, name):
    @cluster.app.workflow(name=name, on_error="stall")
    async def broken() -> None:
        await workflow.wait_for_signal("go")
        raise KeyError("a typo")

    run = cluster.start(broken)
    stage_when(run, "go", StageStatus.WAITING_FOR_SIGNAL)
    run.signal("go")
    stalled = stage_when(run, name, lambda stage: stage.status == "STALLED" and len(stage.attempts) > 2)

    assert stalled.waiting_since == stalled.attempts[1].ended_at

    def check():
        page = get(cluster.server, "/waiting?stalled").html
        shown = re.search(f'id="row-{run.id}-0".*?datetime="([^"]*)"', page, re.DOTALL)
        assert abs(datetime.fromisoformat(shown[1]) - stalled.waiting_since) < timedelta(seconds=1)

    check_while_stalled(run, name, check)


def test_a_group_whose_cause_is_masked_links_to_a_run_of_it(cluster, name):
    run = cluster.start(Pipeline(name, secrets={"s": "S3CRET"}).stage("s", name))
    cluster.raw.fail(cluster.raw.lease(name), "BAD_S3CRET", retryable=False)

    page = get(cluster.server, "/").html
    assert "S3CRET" not in page
    assert re.search(f'<a href="/runs/{run.id}">1 run\\s+failed in <b>{name}', page)


def group_of(server, words):
    """Return the address of the front page's group of failures that is described in these words."""
    links = re.findall(r'<a href="(/\?status=FAILED[^"]*)">(.*?)</a>', get(server, "/").html, re.DOTALL)
    [found] = [url for url, text in links if words in " ".join(re.sub("<[^>]*>", "", text).split())]
    return html.unescape(found)


def test_failures_are_grouped_by_their_step_their_type_and_their_place(cluster, name):
    def look_up(kind):
        return {}[kind]

    @cluster.handler(name=f"step-{name}")
    def step(kind: str) -> int:
        return int(kind) if kind == "value" else look_up(kind) if kind == "deep" else {}[kind]

    @cluster.app.workflow(name=name)
    async def flow(kind: str) -> int:
        with suppress(Failure):
            await step("caught")
        return [][0] if kind == "own" else await step(kind)

    runs = {kind: cluster.start(flow, kind) for kind in ("key", "key too", "deep", "value", "own")}
    for run in runs.values():
        run.wait(60)

    of_step = f"failed in step-{name} of {name} with"
    for words, kinds in {
        f"2 runs {of_step} KeyError at test_filters.py:step": ["key too", "key"],
        f"1 run {of_step} KeyError at test_filters.py:look_up": ["deep"],
        f"1 run {of_step} ValueError": ["value"],
        f"1 run failed in {name} with IndexError at test_filters.py:flow": ["own"],
    }.items():
        url = group_of(cluster.server, words)
        assert get(cluster.server, url).run_ids == [runs[kind].id for kind in kinds]
        assert f"Rerun {len(kinds)} run" in get(cluster.server, f"/all/rerun{url[1:]}").text


def test_rejections_are_set_apart_and_rerun_only_when_asked_for(cluster, name):
    @cluster.app.workflow(name=name)
    async def flow(is_asked: bool) -> None:
        await workflow.approval("ok", "May I?") if is_asked else [][0]

    rejected, broken = cluster.start(flow, True), cluster.start(flow, False)
    [waiting] = wait_until(
        lambda: [each for each in rejected.view().stages.values() if each.approval_message]
    )
    rejected.reject(waiting.name, by="ann", reason="no")
    for run in (rejected, broken):
        run.wait(60)

    needing, _, apart = get(cluster.server, "/").text.partition("Rejected, which needs nothing more")
    assert (f"rejected in {name}" in needing, f"1 run rejected in {name}" in apart) == (False, True)
    assert get(cluster.server, "/all/rerun", name=name).run_ids == [broken.id]
    assert get(
        cluster.server, "/all/rerun" + group_of(cluster.server, f"rejected in {name}")[1:]
    ).run_ids == [rejected.id]


def test_the_list_does_not_count_a_cancelled_runs_stages_as_done(cluster, name):
    def stages():
        return re.search('data-label="Stages">(.*?)<', get(cluster.server, "/", name=name).html)[1]

    run = start(cluster, name)
    assert stages() == "0/1"
    run.cancel()
    assert stages() == "1"


@pytest.mark.parametrize("switch", ["stalled", "wait"])
def test_no_is_not_read_as_yes(cluster, switch):
    for path in ("/", "/all/cancel"):
        page = get(cluster.server, path, **{switch: "no"})
        assert (page.status, "must be yes or be left out" in page.text) == (400, True)


def test_a_selection_keeps_its_list_and_says_how_many_runs_it_leaves_out(cluster, name):
    runs = [start(cluster, name) for _ in range(3)]
    runs[0].cancel()
    form = get(cluster.server, "/", name=name).html.partition('id="selection"')[2]
    hidden = dict(re.findall('type="hidden" name="(.*?)" value="(.*?)"', form))

    page = get(cluster.server, "/all/cancel", id=[run.id for run in runs], **hidden)
    assert "leaves out 1 of the 3 runs that you selected" in page.text
    assert page.link(">Go back") == f"/?name={name}"


def test_a_list_offers_only_the_actions_that_can_apply_to_it(cluster, name):
    def offers(status):
        page = get(cluster.server, "/", name=name, status=status)
        return re.findall(r"(\w+ (?:all|selected))…", page.text)

    start(cluster, name).cancel()
    start(cluster, name)
    cluster.client.start(Pipeline(name).sleep("z", 0)).wait(60)
    assert offers("") == ["Rerun all", "Cancel all", "Rerun selected", "Cancel selected"]
    assert offers("OPEN") == ["Cancel all", "Cancel selected"]
    assert offers("CANCELLED") == ["Rerun all", "Rerun selected"]
    assert offers("COMPLETED") == []


@on_sqlite
@pytest.mark.slow
def test_the_front_page_says_when_it_leaves_out_failures_or_unserved_handlers(own_cluster):
    def says_more():
        text = get(cluster.server, "/").text
        return ["More handlers have no worker" in text, "Older failures have other causes" in text]

    cluster = own_cluster()
    for numbers, is_cut in ((range(50), False), ([50], True)):
        cluster.client.start_many(Pipeline("p").stage("s", f"unserved-{number}") for number in numbers)
        cluster.client.start_many(Pipeline("p").stage("s", "h", retry=None) for _ in numbers)
        for number in numbers:
            cluster.raw.report(cluster.raw.lease(), failure={"message": "no", "code": f"CODE_{number}"})
        assert says_more() == [is_cut, is_cut]


def test_the_filters_of_the_logs_are_trimmed_and_keep_their_form_after_a_mistake(cluster, name):
    run = start(cluster, name)
    assert get(cluster.server, "/logs", run=run.id, stage="s ").status == 200

    for field, typed, words in (("label", {}, "key=value"), ("stage", {"run": run.id}, "has no stage")):
        page = get(cluster.server, "/logs", **typed, **{field: "typo"})
        assert page.status == 400
        assert words in re.search(f'<input name="{field}" value="typo"[^>]*>(.*?)</label>', page.html)[1]


def test_a_search_does_not_reveal_a_secret_in_an_idempotency_key(cluster, name):
    run = cluster.start(
        Pipeline(name, secrets={"s": "hunter22"}).stage("s", name), idempotency_key=f"{name}-hunter22"
    )
    found = [get(cluster.server, "/", q=f"{name}-{more}").run_ids for more in ("", "hu", "hx")]
    assert found == [[run.id], [], []]
    assert counted(cluster.server, q=f"{name}-hu") == []


def test_rerun_all_keeps_the_order_of_a_keys_runs(cluster, name):
    runs = []
    for _ in range(4):
        runs.append(cluster.start(Pipeline(name).stage("s", name), key="one").id)
        cluster.raw.fail(cluster.raw.lease(name), retryable=False)

    ids = re.search('name="ids" value="(.*?)"', get(cluster.server, "/all/rerun", name=name).html)[1]
    post(cluster.server, "/all/rerun", ids=ids)
    for run_id in runs:
        task = cluster.raw.lease(name)
        assert task.run_id == run_id
        cluster.raw.succeed(task)


def test_a_rejection_does_not_hide_a_failure_in_another_branch(cluster, name):
    run = cluster.start(Pipeline(name).approval("ok").stage("s", name, depends_on=[]))
    run.reject("ok", "no")
    cluster.raw.fail(cluster.raw.lease(name), retryable=False)
    assert get(cluster.server, group_of(cluster.server, f"failed in {name}")).run_ids == [run.id]


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ("stauts=FAILED", "no filter 'stauts'; the filters are q, status"),
        ("%3Ci%3E", "no filter '<i>'"),
        ("id=0663", "no filter 'id'"),
        ("stalled", "must be yes or be left out"),
    ],
)
def test_a_parameter_that_would_filter_nothing_is_refused(cluster, name, query, words):
    start(cluster, name)
    for path in ("/", "/all/cancel", "/all/rerun"):
        page = get(cluster.server, f"{path}?name={name}&{query}")
        assert (page.status, page.run_ids, words in page.text) == (400, [], True)
        assert not re.search('Cancel all|name="ids"|<i>', page.html)

"""Every filter that the list shows applies, to the list and to what "Cancel all" acts on."""

import re
from datetime import UTC, timedelta
from uuid import uuid4

import pytest

from perdure import App, Pipeline, StageStatus
from tests.support.cluster import stage_when
from tests.support.web import get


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
    stage_when(stalled, name, StageStatus.STALLED)

    assert get(cluster.server, "/", name=name).run_ids == [other.id, stalled.id]
    page = get(cluster.server, "/", name=name, stalled="yes")
    assert (page.run_ids, 'class="badge STALLED"' in page.html) == ([stalled.id], True)
    assert "a typo" in get(cluster.server, "/").text.partition("Filter")[0]

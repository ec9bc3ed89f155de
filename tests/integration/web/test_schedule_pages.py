"""What the pages of schedules say about times and ticks."""

import re
import uuid
from datetime import UTC, datetime, timedelta

import pytest

from perdure import Pipeline
from tests.support.web import get

NAP = Pipeline("p").sleep("z", 0)


@pytest.fixture
def name(cluster):
    """A name for a schedule, which the test must put."""
    made = uuid.uuid4().hex
    yield made
    cluster.client.schedules.delete(made)


def test_times_are_in_the_schedules_zone_and_in_utc(cluster, name):
    cluster.client.schedules.put(name, NAP, cron="0 12 1 1 *", timezone="Asia/Tokyo")
    assert re.search(
        r"01-01 12:00:00 JST \d+-01-01 03:00:00 UTC", get(cluster.server, "/schedule", name=name).text
    )
    assert "01-01 12:00:00 JST" in get(cluster.server, "/schedules").text


def test_nearly_two_days_do_not_read_as_one(cluster, name):
    cluster.client.schedules.put(name, NAP, at=datetime.now(UTC) + timedelta(hours=47.5))
    assert "in 1 d 23 h" in get(cluster.server, "/schedule", name=name).text


def test_a_manual_tick_is_marked_and_a_deleted_run_is_not_linked(cluster, name):
    cluster.client.schedules.put(name, NAP, every=86400, overlap="allow")
    kept, deleted = (cluster.client.schedules.trigger(name) for _ in range(2))
    deleted.wait(60)
    deleted.delete()

    page = get(cluster.server, "/schedule", name=name)
    assert page.text.count("manual") == 2
    assert re.findall('href="/runs/(.*?)"', page.html) == [kept.id]
    assert f"{deleted.id} has been deleted." in page.text


def test_a_full_page_of_ticks_offers_a_next_page_only_if_there_is_one(cluster, name):
    cluster.client.schedules.put(name, NAP, every=86400, overlap="allow")
    for _ in range(25):
        cluster.client.schedules.trigger(name)
    assert 'rel="next"' not in get(cluster.server, "/schedule", name=name).html

    cluster.client.schedules.trigger(name)
    older = get(cluster.server, "/schedule", name=name).link('rel="next"')
    assert get(cluster.server, older).text.count("manual") == 1


def test_a_tick_shows_how_its_run_ended(cluster, name):
    cluster.client.schedules.put(name, Pipeline("p").approval("ok"), every=86400)
    run = cluster.client.schedules.trigger(name)
    run.reject("ok", reason="no")
    assert f"Started {run.id} Failed" in get(cluster.server, "/schedule", name=name).text

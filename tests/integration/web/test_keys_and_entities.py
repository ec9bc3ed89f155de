"""What the pages and the metrics say of keys, limits on open runs and entities."""

import html
import re
import uuid
from dataclasses import dataclass, field

import pytest
from prometheus_client.parser import text_string_to_metric_families

from lib.processes import wait_until
from perdure import Failure, Pipeline, Policy, workflow
from tests.support.web import get

ODD = " a/b?c=&<i>'\"#%"


@pytest.fixture
def name():
    return f"n{uuid.uuid4().hex}"


@pytest.fixture
def cart(cluster, name):
    @cluster.app.entity(name=name)
    @dataclass
    class Cart:
        items: list[str] = field(default_factory=list)

        async def add(self, item: str) -> None:
            if not item:
                raise Failure("it is empty")
            self.items.append(item)

        async def hold(self) -> None:
            await workflow.wait_for_signal("go")

    return Cart


def linked_runs(page, element):
    return re.findall(
        'href="/runs/([0-9a-f]+)"', re.search(f'id="{element}".*?</(p|li)>', page.html, re.S)[0]
    )


def gauges(server, name):
    """Return the total, the longest queue and the oldest wait of the runs that wait under this name."""
    families = text_string_to_metric_families(get(server, "/metrics").html)
    return [
        (each.labels["behind"], each.value)
        for family in families
        for each in family.samples
        if each.labels.get("name") == name
    ]


def test_a_key_finds_its_runs_and_their_pages_say_who_waits_behind_whom(cluster, name):
    server, key, nap = cluster.server, ODD + name, Pipeline(name).sleep("z", 600)
    ids = [cluster.start(nap, key=key, if_open="queue").id for _ in range(3)]
    for _ in range(2):
        cluster.start(nap, key=name, if_open="queue")

    first, second = (get(server, f"/runs/{each}") for each in ids[:2])
    assert (key.strip() in first.text, "<i>" in first.html) == (True, False)
    assert linked_runs(first, "behind-it") == ids[1:]
    assert (linked_runs(second, "waits-behind"), linked_runs(second, "behind-it")) == (ids[:1], ids[2:])

    listed = get(server, first.link(">All runs of its key"))
    assert listed.run_ids == get(server, "/", q=key).run_ids == ids[::-1]
    assert get(server, listed.link(">Cancel all")).run_ids == ids[::-1]
    assert get(server, "/all/cancel", key=key, q=name).run_ids == []

    total, longest, oldest = gauges(server, name)
    assert (total, longest, oldest[1] > 0) == (("key", 3), ("key", 2), True)


def test_a_policy_shows_the_runs_that_wait_for_it(cluster, name):
    cluster.client.policies.put(Policy(name, pipeline=name, open_runs=1))
    cluster.callback(cluster.client.policies.delete, name)
    _, waiting = (cluster.start(Pipeline(name).sleep("z", 600)) for _ in range(2))

    page = get(cluster.server, get(cluster.server, f"/runs/{waiting.id}").link(">See the policy"))
    assert f"1 open run 1 run waiting , with 1 under way Among them: {waiting.id}" in page.text
    assert gauges(cluster.server, name)[0] == ("policy", 1)


def test_an_entity_has_a_page_with_masked_state_its_queue_and_its_calls(cluster, cart, name):
    server = cluster.server

    @cluster.app.workflow
    async def shop(secret: str) -> None:
        await workflow.entity(cart, f"of {secret}").call(cart.add, secret)
        await workflow.entity(cart, ODD).call(cart.add, secret)
        await workflow.entity(cart, ODD).call(cart.hold)

    shopping = cluster.start(shop, "s3cret", secrets={"s": "s3cret"})
    wait_until(lambda: "call 'hold'" in (shopping.view().waiting_on or ""))
    holding, added = (each.id for each in cluster.client.runs(name=name, key=ODD))
    delayed = cluster.client.entity(cart, ODD).send(cart.add, "jam", delay=600)
    queued = cluster.client.entity(cart, ODD).send(cart.add, "tea")

    run_page = get(server, f"/runs/{shopping.id}")
    assert linked_runs(run_page, "awaited") == linked_runs(run_page, "stage-3") == [holding]

    listed = get(server, "/entities", name=name)
    page = get(server, listed.link(f">{re.escape(html.escape(ODD[:6]))}"))
    assert page.run_ids == [holding, queued.id, delayed.id, added]
    assert '{ "items": [ "[REDACTED]" ] }' in page.text
    assert "of [REDACTED]" in listed.text
    assert "of [REDACTED]" not in get(server, "/entities", name=name, prefix=ODD[:4]).text

    [of_secret] = cluster.client.runs(name=name, key="of s3cret")
    masked = get(server, get(server, f"/runs/{of_secret.id}").link(">Its entity"))
    assert masked.run_ids == [of_secret.id]
    assert [each.html.count("s3cret") + each.html.count("<i>") for each in (listed, page, masked)] == [0] * 3


def test_a_call_offers_no_rerun_once_a_later_one_has_begun(cluster, cart):
    cluster.serve()
    entity = cluster.client.entity(cart, "k")
    failed = entity.send(cart.add, "")
    failed.wait(60)

    def offers():
        paths = (f"/runs/{failed.id}", f"/runs/{failed.id}/stages/0")
        return [f"/runs/{failed.id}/rerun" in get(cluster.server, path).html for path in paths]

    assert offers() == [True, True]
    entity.call(cart.add, "tea")
    assert offers() == [False, False]


def test_a_search_for_an_entity_is_trimmed_and_leads_to_a_key_that_has_only_calls(cluster, cart, name):
    first_call = cluster.client.entity(cart, "new").send(cart.add, "tea")
    trimmed = get(cluster.server, "/entities", name=f"{name} ", prefix=" new").headers["location"]
    calls = get(cluster.server, trimmed).link(">See the calls of the key new")
    assert get(cluster.server, calls).run_ids == [first_call.id]


def test_a_failed_call_needs_a_person_only_while_it_can_be_rerun(cluster, cart, name):
    def counts():
        needing, _, apart = get(cluster.server, "/").text.partition("can no longer be rerun")
        return [re.findall(rf"(\d+) runs? failed in entity:{name}", text) for text in (needing, apart)]

    cluster.serve()
    entity = cluster.client.entity(cart, "k")
    for each in (entity, cluster.client.entity(cart, "other")):
        each.send(cart.add, "").wait(60)
    assert counts() == [["2"], []]

    entity.call(cart.add, "tea")
    assert counts() == [["1"], ["1"]]


def test_a_failed_call_of_an_entity_that_has_expired_needs_no_person(cluster, name):
    @cluster.app.entity(name=name, idle_ttl=0.2)
    @dataclass
    class Counter:
        count: int = 0

        async def add(self, number: int) -> None:
            if not number:
                raise Failure(f"the count is {self.count}")
            self.count += number

    def fails_on_state():
        """A call that began after the state had expired could still be rerun."""
        counter = cluster.client.entity(Counter, uuid.uuid4().hex)
        _, failed = (counter.send(Counter.add, number) for number in (1, 0))
        return failed.wait(60).error.message == "the count is 1"

    cluster.serve()
    wait_until(fails_on_state)
    wait_until(
        lambda: (
            name in get(cluster.server, "/").text.partition("no longer be rerun")[2].partition("Filter")[0]
        )
    )

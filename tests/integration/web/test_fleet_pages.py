"""What the pages of policies and of workers say about the stages that wait, and about workers that have gone."""

import re
import uuid

import pytest

from lib.processes import wait_until
from perdure import Breaker, Pipeline, Policy, Stage
from perdure.v1.worker_service_pb2 import LeaseRequest
from perdure_server.views.fleet.hold_counts import MOST_CHECKED
from tests.support.web import get


@pytest.fixture
def name(cluster):
    """A name for a handler and its policy, which the test must put."""
    made = uuid.uuid4().hex
    yield made
    cluster.client.policies.delete(made)


def row(cluster, path, row_id):
    page = get(cluster.server, path)
    found = re.search(f'<tr id="{row_id}">.*?</tr>', page.html, re.DOTALL)
    return page._replace(html=f"<main{found[0]}").text if found else ""


def for_customers(handler, customers, **options):
    return [Pipeline("p", labels={"customer": each}, **options).stage("a", handler) for each in customers]


@pytest.mark.parametrize("conditions", [{}, {"pipeline": "p"}, {"per_label": "customer"}])
def test_stages_are_held_while_the_limit_is_full_whether_or_not_a_worker_has_asked(cluster, name, conditions):
    def counts():
        return cluster.client.policies.get(name).held, row(cluster, "/workers", f"route-{name}").split()[3:5]

    cluster.client.policies.put(Policy(name, handler=name, concurrency=1, **conditions))
    runs = cluster.client.start_many(for_customers(name, ["ada"] * 4))
    assert cluster.client.policies.get(name).held == 0

    cluster.raw.lease(name)
    assert counts() == (3, ["0", "3"])
    assert re.search(f"3 stages held .* 3 of {name}", row(cluster, "/policies", f"policy-{name}"))
    assert "held by policy" in runs[-1].view().waiting_on
    assert "See the policy that holds it" in get(cluster.server, f"/runs/{runs[-1].id}").text

    assert cluster.raw.lease_all(name) == []
    cluster.client.start_many(for_customers(name, ["ada"]))
    assert counts() == (4, ["0", "4"])
    assert f"4 of {name}" in row(cluster, "/policies", f"policy-{name}")

    cluster.client.policies.put(Policy(name, handler=name, concurrency=9, **conditions))
    assert counts() == (0, ["4", "0"])
    assert "Nothing, with 1 running" in row(cluster, "/policies", f"policy-{name}")


def test_nothing_is_held_once_the_running_attempt_has_ended_and_no_worker_comes(cluster, name):
    cluster.client.policies.put(Policy(name, handler=name, concurrency=1))
    cluster.client.start_many(for_customers(name, ["ada"] * 3))
    [task] = cluster.raw.lease_all(name)
    cluster.raw.succeed(task)

    assert "Nothing, with 0 running" in row(cluster, "/policies", f"policy-{name}")


def test_every_customer_that_is_held_can_be_listed(cluster, name):
    customers = [f"c{number:02}" for number in range(52)]
    cluster.client.policies.put(Policy(name, handler=name, concurrency=1, per_label="customer"))
    stages = (
        Stage(f"s{number}", name, depends_on=[], labels={"customer": each})
        for number, each in enumerate(customers * 2)
    )
    cluster.start(Pipeline("p").add(*stages))
    while cluster.raw.lease_all(name):
        pass

    assert "52 stages held" in row(cluster, "/policies", f"policy-{name}")
    first = get(cluster.server, get(cluster.server, "/policies").link(">List all that it holds back"))
    second = get(cluster.server, first.link('rel="next"'))
    assert re.findall("for '(.*?)'", first.text + second.text) == customers
    assert 'rel="next"' not in second.html


def test_an_open_breaker_says_whose_it_is_with_secrets_masked(cluster, name):
    cluster.client.policies.put(Policy(name, handler=name, breaker=Breaker(1, 600), per_label="customer"))
    cluster.client.start_many(for_customers(name, ["ada", "is s3cret"], secrets={"s": "s3cret"}))
    for task in cluster.raw.lease_all(name):
        cluster.raw.fail(task)

    expected = "Breaker open for ada Breaker open for is [REDACTED]"
    assert expected in row(cluster, "/policies", f"policy-{name}")
    assert expected in get(cluster.server, "/policies", name=name).text


@pytest.mark.slow
def test_a_count_that_may_be_too_low_says_so(cluster, name):
    cluster.client.policies.put(Policy(name, handler=name, concurrency=1, pipeline="p"))
    cluster.start(Pipeline("p").add(*(Stage(f"s{n}", name, depends_on=[]) for n in range(MOST_CHECKED + 2))))
    cluster.raw.lease(name)
    for path in ("/policies", "/workers"):
        assert "More may be held" in get(cluster.server, path).text
    assert cluster.client.policies.get(name).may_hold_more
    assert f"{MOST_CHECKED}+" in cluster.cli("policy", "list").stdout

    cluster.client.policies.put(Policy(name, handler=name, concurrency=1))
    assert "More may be held" not in get(cluster.server, "/policies").text
    view = cluster.client.policies.get(name)
    assert (view.held, view.may_hold_more) == (MOST_CHECKED + 1, False)


@pytest.mark.slow
def test_the_handlers_of_a_worker_that_has_gone_stay_listed_as_unserved_on_every_server(own_cluster):
    cluster, handler = own_cluster(), uuid.uuid4().hex
    request = LeaseRequest(worker_id="w", handlers=[{"name": handler}], wait_seconds=60)
    call = cluster.raw.work.Lease.future(request)
    wait_until(lambda: "1 worker" in row(cluster, "/workers", f"route-{handler}"))

    call.cancel()
    wait_until(lambda: "No worker Last served" in row(cluster, "/workers", f"route-{handler}"))
    cluster.server.kill()
    assert "No worker Last served" in row(own_cluster(), "/workers", f"route-{handler}")


@pytest.mark.slow
def test_a_busy_worker_that_stops_calling_is_marked_before_it_is_dropped(own_cluster):
    cluster = own_cluster(lease_seconds=8)
    cluster.raw.lease_all(max_tasks=0)
    wait_until(lambda: "raw Silent, and may have died" in get(cluster.server, "/workers").text)

    cluster.raw.lease_all(max_tasks=0)
    assert "Silent" not in get(cluster.server, "/workers").text

"""A policy's `open_runs` limits whole runs."""

import pytest

from perdure import InvalidRequest, Pipeline, Policy, workflow
from tests.support.timed import HOUR

NAP = Pipeline("nap").sleep("nap", HOUR)


def under_way(timed):
    return sorted(
        each.labels.get("n", "")
        for each in timed.client.runs(status="RUNNING")
        if not each.is_waiting_for_turn
    )


def start_naps(timed, *tenants, **options):
    return [timed.start(NAP, labels={"tenant": each[0], "n": each}, **options) for each in tenants]


def test_each_label_value_has_its_own_places_and_a_sleeping_run_keeps_one(timed):
    timed.client.policies.put(Policy("naps", pipeline="nap", open_runs=2, per_label="tenant"))
    runs = start_naps(timed, "a1", "a2", "a3", "a4", "a5", "b1")
    timed.start(Pipeline("other").sleep("nap", 1), labels={"n": "other"})
    assert under_way(timed) == ["a1", "a2", "b1", "other"]
    assert runs[3].view().waiting_on == (
        "waiting for its turn: policy 'naps' allows no more than the 2 open runs that it has for 'a', "
        "and 1 run is ahead of this one"
    )
    policy = timed.client.policies.get("naps")
    assert (policy.open_runs, policy.runs_under_way, policy.runs_waiting) == (2, 3, 3)

    runs[2].cancel()
    timed.advance(HOUR)
    assert under_way(timed) == ["a4", "a5"]


def test_it_counts_runs_however_they_were_started(timed):
    @timed.app.workflow
    async def starter():
        await workflow.start(NAP, labels={"n": "by a workflow"})

    timed.client.policies.put(Policy("naps", pipeline="nap", open_runs=1))
    failed = timed.start(Pipeline("nap", labels={"n": "by a rerun"}).wait_for_signal("go", timeout=0))
    start_naps(timed, "first")
    timed.start(starter)
    timed.schedules.put(
        "naps", Pipeline("nap", labels={"n": "by a schedule"}).sleep("nap", HOUR), every=99 * HOUR
    )
    timed.schedules.trigger("naps")
    failed.rerun()

    for expected in ("first", "by a workflow", "by a schedule"):
        timed.advance()
        assert (under_way(timed), failed.view().is_waiting_for_turn) == ([expected], True)
        timed.advance(HOUR)
    assert failed.view().is_terminal


def test_a_new_policy_counts_the_runs_that_are_under_way_but_not_the_delayed_ones(timed):
    start_naps(timed, "a1", "a2")
    start_naps(timed, "late1", "late2", delay=2 * HOUR)
    timed.client.policies.put(Policy("naps", open_runs=1))
    start_naps(timed, "a3")
    assert under_way(timed) == ["a1", "a2"]
    for expected in ("a3", "late1", "late2"):
        timed.advance(HOUR)
        assert under_way(timed) == [expected]


def test_a_changed_or_deleted_policy_lets_waiting_runs_begin(timed):
    policies = timed.client.policies
    policies.put(Policy("naps", open_runs=1))
    start_naps(timed, "a1", "a2", "a3", "b1", "b2", "b3")
    policies.put(Policy("naps", open_runs=2))
    assert under_way(timed) == ["a1", "a2"]
    policies.put(Policy("naps", open_runs=2, per_label="tenant"))
    assert under_way(timed) == ["a1", "a2", "b1", "b2"]
    policies.put(Policy("naps", open_runs=2, labels={"tenant": "b"}))
    assert under_way(timed) == ["a1", "a2", "a3", "b1", "b2"]
    policies.delete("naps")
    assert len(under_way(timed)) == 6


def test_a_tenant_that_is_at_its_own_limit_takes_no_more_of_a_shared_one(timed):
    timed.client.policies.put(Policy("all", open_runs=3))
    timed.client.policies.put(Policy("each", open_runs=1, per_label="tenant"))
    start_naps(timed, "a1", "a2", "a3", "b1", "c1", "d1")
    assert under_way(timed) == ["a1", "b1", "c1"]
    timed.advance(HOUR)
    assert under_way(timed) == ["a2", "d1"]


def test_a_run_that_waits_for_its_key_takes_no_place(timed):
    timed.client.policies.put(Policy("all", open_runs=2))
    start_naps(timed, "a1", "a2", key="a", if_open="queue")
    start_naps(timed, "b1", "c1")
    assert under_way(timed) == ["a1", "b1"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"open_runs": 0}, "open_runs must be from 1"),
        ({"open_runs": 1, "handler": "h"}, "does not go with handler"),
    ],
)
def test_a_bad_limit_is_refused(timed, options, message):
    with pytest.raises(InvalidRequest, match=message):
        timed.client.policies.put(Policy("p", **options))


def test_runs_that_have_every_place_and_await_held_runs_are_named_as_a_deadlock(timed):
    @timed.app.workflow
    async def chain(depth: int) -> int:
        return depth and 1 + await workflow.get_run(await workflow.start(chain, depth - 1)).result()

    timed.client.policies.put(Policy("all", open_runs=3))
    nap = timed.start(NAP)
    run = timed.start(chain, 3)

    def held():
        return next(each for each in timed.client.runs() if each.is_waiting_for_turn).waiting_on

    assert "policy 'all' allows no more" in held()
    assert "deadlock" not in held()
    nap.cancel()
    timed.advance()
    assert (
        "this is a deadlock, since each of those open runs waits for a run that the policy holds back"
        in held()
    )
    timed.client.policies.put(Policy("all", open_runs=4))
    assert run.result(10) == 3

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from lib.processes import wait_until
from perdure import (
    Breaker,
    Client,
    Context,
    Failure,
    InvalidRequest,
    NotFound,
    Pipeline,
    Policy,
    Rate,
    Retry,
    Stage,
    workflow,
)
from tests.support.cluster import execute, outcomes, stage_when
from tests.support.timed import START


@pytest.fixture
def policies(cluster):
    yield cluster.client.policies
    cluster.cancel_open_runs()
    for policy in cluster.client.policies.list():
        cluster.client.policies.delete(policy.name)


def wide(width, name="s", handler="h", **options):
    return Pipeline(name).add(*(Stage(f"{name}{n}", handler, depends_on=[], **options) for n in range(width)))


def names(tasks):
    return [task.stage for task in tasks]


def began(view):
    return sorted(
        (each.started_at - START).total_seconds() for stage in view.stages.values() for each in stage.attempts
    )


def test_a_policy_comes_back_as_it_was_put(policies):
    policy = Policy(
        "partner",
        handler="send",
        pipeline="p",
        labels={"tier": "é"},
        retry=Retry(2, interval=3, backoff="fixed", jitter=False, on=["TIMEOUT"]),
        timeout=9,
        concurrency=5,
        rate=Rate(10, per=2),
        breaker=Breaker(3, cooldown=7),
        per_label="customer",
    )
    policies.put(policy)

    idle = {
        "held": 0,
        "running": 0,
        "breaker_open": False,
        "runs_under_way": 0,
        "runs_waiting": 0,
        "may_hold_more": False,
    }
    assert vars(policies.get("partner")) == vars(policy) | idle
    policies.delete("partner")
    assert policies.list() == []
    with pytest.raises(NotFound, match="no policy 'partner'"):
        policies.delete("partner")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "at least one of"),
        ({"concurrency": 0}, "concurrency must be from 1 to 10000, not 0"),
        ({"rate": Rate(0)}, "rate.count must be at least 1"),
        ({"rate": Rate(1, per=0)}, "rate.per must be more than 0"),
        ({"rate": 5}, "rate must be a Rate"),
        ({"breaker": Breaker(0)}, "breaker.failures must be at least 1"),
        ({"timeout": -1}, "timeout must be more than 0"),
        ({"timeout": 1, "per_label": "k"}, "per_label needs"),
    ],
)
def test_a_bad_policy_is_refused_with_its_field(policies, options, message):
    with pytest.raises(InvalidRequest, match=message):
        policies.put(Policy("bad", **options))


def test_a_held_stage_stays_ready_names_its_policy_and_holds_up_nothing_else(cluster, policies):
    policies.put(Policy("two", handler="h", pipeline="s", concurrency=2))
    run = cluster.start(wide(5))
    cluster.start(wide(1, "free"))

    first, free, second = tasks = cluster.raw.lease_all()
    assert names(tasks) == ["s0", "free0", "s1"]
    for name in ("s2", "s4"):
        held = run.view().stages[name]
        assert (held.status, held.attempts) == ("READY", [])
        assert held.waiting_on == "held by policy 'two': 2 running, and its concurrency is 2"
    assert (policies.get("two").running, policies.get("two").held) == (2, 3)

    cluster.raw.succeed(free)
    assert cluster.raw.lease_all() == []
    cluster.raw.succeed(first)
    assert names(cluster.raw.lease_all()) == ["s2"]
    assert names(cluster.raw.succeed_and_lease([second])) == ["s3"]


def test_a_limit_counts_the_leases_from_before_it_and_lets_go_when_raised_or_deleted(cluster, policies):
    cluster.start(wide(6))
    running = cluster.raw.lease_all(max_tasks=2)

    policies.put(Policy("p", concurrency=2))
    assert cluster.raw.lease_all() == []
    cluster.raw.succeed(running[0])
    assert len(cluster.raw.lease_all()) == 1

    policies.put(Policy("p", concurrency=3))
    assert len(cluster.raw.lease_all()) == 1
    policies.delete("p")
    assert len(cluster.raw.lease_all()) == 2


def test_each_value_of_a_label_has_a_limit_of_its_own_under_an_overall_one(cluster, policies):
    policies.put(Policy("each", concurrency=1, per_label="customer"))
    policies.put(Policy("all", concurrency=2))
    pipeline = Pipeline("p", labels={"customer": "c"})
    for name in ("a1", "a2", "a3", "b1", "b2"):
        pipeline.stage(name, "h", depends_on=[], labels={"customer": name[0]})
    run = cluster.start(pipeline.stage("c1", "h", depends_on=[]))

    running, order = cluster.raw.lease_all(), []
    assert names(running) == ["a1", "b1"]
    assert "policy 'each' for 'a'" in run.view().stages["a2"].waiting_on
    while running:
        assert max(Counter(task.stage[0] for task in running).values()) == 1
        assert len(running) <= 2
        order.append(running[0].stage)
        cluster.raw.succeed(running.pop(0))
        running += cluster.raw.lease_all()
    assert sorted(order) == ["a1", "a2", "a3", "b1", "b2", "c1"]


def test_a_small_run_alternates_with_a_huge_one_behind_the_same_limit(cluster, policies):
    policies.put(Policy("one", concurrency=1))
    cluster.start(wide(300))
    tasks = cluster.raw.lease_all()
    cluster.start(wide(1, "small"))
    cluster.start(wide(1, "urgent", priority=1))

    order = [names(tasks := cluster.raw.succeed_and_lease(tasks))[0] for _ in range(4)]
    assert order == ["urgent0", "s1", "small0", "s2"]


@pytest.mark.parametrize("end", ["cancel", "skip", "rerun"])
@pytest.mark.slow
def test_the_next_stage_starts_when_the_holder_of_a_limit_of_one_is_ended(own_cluster, end):
    # The holder's slot is freed only when its lease expires.
    cluster = own_cluster(lease_seconds=3)
    cluster.client.policies.put(Policy("one", concurrency=1))
    holder = cluster.start(wide(1))
    cluster.start(wide(1, "next"))
    assert names(cluster.raw.lease_all()) == ["s0"]

    getattr(holder, end)(*([] if end == "cancel" else ["s0"]))
    assert cluster.raw.lease().stage == "next0"


@pytest.mark.slow
def test_the_next_stage_starts_when_the_holder_of_a_limit_of_one_is_killed(own_cluster):
    cluster = own_cluster(lease_seconds=1)
    cluster.client.policies.put(Policy("one", concurrency=1))
    worker = cluster.worker_process()
    stage_when(cluster.start("deaf"), "deaf", "RUNNING")
    cluster.start(wide(1, "next"))

    worker.kill()
    cluster.server.kill()
    cluster.server.start()
    assert cluster.raw.lease().stage == "next0"


@pytest.mark.slow
def test_a_deleted_policy_releases_its_stages_though_the_server_dies_before_it_answers(own_cluster):
    cluster = own_cluster()
    cluster.client.policies.put(Policy("daily", rate=Rate(1, per=86400)))
    cluster.start(wide(2))
    assert names(cluster.raw.lease_all()) == ["s0"]

    with Client(cluster.server.address) as impatient, ThreadPoolExecutor() as threads:
        threads.submit(impatient.policies.delete, "daily")
        wait_until(lambda: not cluster.client.policies.list())
        cluster.server.kill()
        impatient.close()
    cluster.server.start()

    assert cluster.raw.lease().stage == "s1"


def test_held_stages_go_on_after_a_pause_and_after_the_first_of_them_is_skipped(cluster, policies):
    policies.put(Policy("one", concurrency=1))
    run = cluster.start(wide(4))
    tasks = cluster.raw.lease_all()
    run.skip("s1")
    tasks = cluster.raw.succeed_and_lease(tasks)
    assert names(tasks) == ["s2"]

    run.pause()
    assert cluster.raw.succeed_and_lease(tasks) == []
    run.resume()
    assert names(cluster.raw.lease_all()) == ["s3"]


def test_no_span_of_a_rates_period_has_more_starts_than_its_count(timed):
    timed.client.policies.put(Policy("slow", rate=Rate(3, per=60)))
    first = timed.start(wide(2, handler="echo"))
    timed.advance(40)
    second = timed.start(wide(6, handler="echo"))

    assert "its rate of 3 in 60 s is used up until 00:01:00 UTC" in second.view().waiting_on
    assert began(first.view()) + began(second.wait(60)) == [0, 0, 40, 60, 60, 100, 120, 120]


def test_a_breaker_holds_stages_while_open_and_lets_one_probe_through(timed):
    is_up = False

    @timed.handler(retry=Retry(9, interval=1, backoff="fixed", jitter=False))
    def call():
        if not is_up:
            raise ConnectionError

    timed.client.policies.put(Policy("partner", handler="call", breaker=Breaker(failures=2, cooldown=100)))
    run = timed.start(wide(2, handler="call"))
    timed.advance(50)
    assert (
        "its breaker is open after 2 failures in a row; a probe goes at 00:01:40 UTC" in run.view().waiting_on
    )
    assert timed.client.policies.get("partner").breaker_open

    timed.advance(100)
    is_up = True
    assert began(run.wait(60)) == [0, 0, 100, 200, 200]
    assert not timed.client.policies.get("partner").breaker_open


def test_deleting_a_policy_and_putting_it_again_closes_its_breaker(cluster, policies):
    policies.put(policy := Policy("partner", breaker=Breaker(failures=1, cooldown=3600)))
    cluster.start(wide(2))
    cluster.raw.fail(cluster.raw.lease())
    assert cluster.raw.lease_all() == []

    policies.delete("partner")
    policies.put(policy)
    assert names(cluster.raw.lease_all()) == ["s1"]


def test_a_final_failure_does_not_open_a_breaker(timed):
    @timed.handler
    def call():
        raise Failure("no", code="BUSINESS_REJECTED")

    timed.client.policies.put(Policy("partner", breaker=Breaker(failures=1)))
    assert [began(timed.start(call).view()) for _ in range(2)] == [[0], [0]]


def test_the_most_specific_retry_replaces_the_stages_even_in_mid_attempt(cluster, policies):
    run = cluster.start(Pipeline("p", labels={"k": "v"}).stage("a", "h", retry=Retry(9, interval=0)))
    task = cluster.raw.lease()
    policies.put(Policy("broad", handler="h", retry=Retry(5, interval=0)))
    policies.put(Policy("narrow", handler="h", labels={"k": "v"}, retry=Retry(1, interval=0)))
    policies.put(Policy("other", handler="h", pipeline="q", labels={"k": "v"}, retry=Retry(7, interval=0)))

    cluster.raw.fail(task)
    cluster.raw.fail(cluster.raw.lease())
    assert (run.view().status, outcomes(run.view().stages["a"])) == ("FAILED", ["FAILED", "FAILED"])


def test_the_shortest_timeout_holds(cluster, policies):
    policies.put(Policy("long", timeout=500))
    policies.put(Policy("short", handler="h", timeout=50))
    cluster.start(Pipeline("p").stage("none", "h").stage("more", "h", depends_on=[], timeout=90))
    cluster.start(Pipeline("p").stage("less", "h", timeout=20))

    timeouts = {task.stage: task.timeout_seconds for task in cluster.raw.lease_all()}
    assert timeouts == {"none": 50, "more": 50, "less": 20}


def test_a_policy_for_a_whole_run_applies_to_a_workflows_steps_and_not_to_the_workflow(timed):
    @timed.handler
    def remaining(ctx: Context) -> float:
        return ctx.cancellation.remaining

    @timed.app.workflow
    async def slow() -> list[float]:
        await asyncio.sleep(3600)
        return [await remaining(), workflow.now().minute, await remaining(), workflow.now().minute]

    timed.client.policies.put(Policy("all", pipeline="slow", timeout=30, rate=Rate(1, per=60)))
    left, minute, _, later = timed.start(slow).result(60)
    assert (left <= 30, minute, later) == (True, 0, 1)


@pytest.mark.parametrize("narrowed", [{"handler": "other"}, {"per_label": "customer"}])
def test_a_policy_that_is_narrowed_releases_the_stages_that_it_no_longer_holds(timed, narrowed):
    timed.client.policies.put(Policy("limit", rate=Rate(1, per=3600)))
    timed.client.start("h", labels={"customer": "first"})
    pipeline = Pipeline("p")
    for name in ("ada", "bob", "cy"):
        pipeline.stage(name, "h", depends_on=[], labels={"customer": name})
    timed.client.start(pipeline)
    assert len(timed.raw.lease_all()) == 1

    timed.client.policies.put(Policy("limit", rate=Rate(1, per=3600), **narrowed))
    assert sorted(task.stage for task in timed.raw.lease_all()) == ["ada", "bob", "cy"]


def test_a_slot_that_a_crash_has_leaked_is_freed_even_if_the_limiter_is_never_idle(timed, db):
    timed.client.policies.put(Policy("two", handler="echo", concurrency=2))
    timed.start("echo")
    execute(db, """UPDATE perdure_limiters SET state = replace(state, '[[],{}', '[[],{"gone.0.1":false}')""")
    assert timed.client.policies.get("two").running == 1

    for _ in range(8):
        timed.advance(10)
        timed.start("echo")
    assert timed.client.policies.get("two").running == 0

from collections import Counter
from uuid import uuid4

import pytest

from lib.processes import wait_until
from perdure import Context, Pipeline, Stage
from perdure.v1 import worker_service_pb2 as wire


def wide(width, name="wide", handler="h", **options):
    return Pipeline(name, **options).add(*(Stage(f"{name}{n}", handler, depends_on=[]) for n in range(width)))


def names(tasks):
    return [task.stage for task in tasks]


def test_a_small_run_alternates_with_a_huge_one_that_came_first(cluster):
    cluster.start(wide(2_000))
    cluster.start(wide(2, "small"))

    assert names(cluster.raw.lease_all(max_tasks=6)) == [
        "wide0",
        "small0",
        "wide1",
        "small1",
        "wide2",
        "wide3",
    ]


@pytest.mark.slow
def test_runs_alternate_one_lease_at_a_time_and_across_a_restart(own_cluster):
    cluster = own_cluster()
    for name in "ab":
        cluster.start(wide(3, name))
    leased = [cluster.raw.lease() for _ in range(3)]

    cluster.server.kill()
    cluster.server.start()
    leased += [cluster.raw.lease() for _ in range(3)]
    assert names(leased) == ["a0", "b0", "a1", "b1", "a2", "b2"]


def test_a_run_of_higher_priority_takes_no_turns_with_a_lower(cluster):
    cluster.start(wide(2, "low"))
    cluster.start(wide(3, "high"), priority=1)

    assert names(cluster.raw.lease_all()) == ["high0", "high1", "high2", "low0", "low1"]


def test_the_rest_of_a_wide_run_is_served_after_its_first_stage_is_skipped_and_after_a_pause(cluster):
    run = cluster.start(wide(4))
    run.skip("wide0")
    run.skip("wide2")
    run.pause()
    assert cluster.raw.lease_all() == []

    run.resume()
    assert names(cluster.raw.lease_all()) == ["wide1", "wide3"]


def test_a_handler_that_nobody_serves_holds_up_no_other_stage_of_its_run(cluster):
    cluster.start(wide(3, handler="unserved").stage("served", "h", depends_on=[]))

    assert names(cluster.raw.lease_all()) == ["served"]


def test_a_report_can_bring_back_the_stage_that_follows(cluster):
    cluster.start(Pipeline("p").stage("a", "h").stage("b", "h"))

    (following,) = cluster.raw.succeed_and_lease(cluster.raw.lease_all())
    assert following.stage == "b"
    assert cluster.raw.succeed_and_lease([following]) == []


def test_a_busy_worker_leaves_what_follows_its_report_to_one_that_is_waiting(cluster):
    cluster.start(Pipeline("p").stage("a", "h").stage("b", "h").stage("c", "h"))
    tasks = cluster.raw.lease_all()
    waiting = cluster.raw.work.Lease.future(wire.LeaseRequest(worker_id="idle", handlers=[{"name": "h"}]))
    wait_until(lambda: "idle" in [worker.id for worker in cluster.client.workers()])

    tasks = cluster.raw.succeed_and_lease(tasks, held_tasks=0)
    assert names(tasks) == ["b"]
    assert cluster.raw.succeed_and_lease(tasks, held_tasks=5) == []
    assert names(waiting.result().tasks) == ["c"]


@pytest.fixture
def handler():
    """The name of a handler whose durations the server has not seen."""
    return uuid4().hex


def serving(cluster, handler):
    return {worker.id for worker in cluster.client.workers() if handler in worker.handlers}


def shares_of_idle_workers(cluster, handler, width):
    """Start a run of this width while four workers wait, and return how many of its stages each is given."""
    requests = [
        wire.LeaseRequest(worker_id=f"idle{n}", handlers=[{"name": handler}], max_tasks=100, wait_seconds=60)
        for n in range(4)
    ]
    calls = [cluster.raw.work.Lease.future(request) for request in requests]
    wait_until(lambda: len(serving(cluster, handler) - {"raw"}) == 4)
    cluster.start(wide(width, "last", handler))

    def shares():
        return sorted(len(call.result().tasks) if call.done() else 0 for call in calls)

    wait_until(lambda: sum(shares()) == width)
    given = shares()
    for call in calls:
        call.cancel()
    return given


@pytest.mark.parametrize(
    ("durations", "width", "shares"),
    [
        pytest.param([0.0001] * 600, 8, [0, 0, 0, 8], id="quick"),
        pytest.param([0.0001] * 600, 160, [40, 40, 40, 40], id="quick, and more than fit together"),
        pytest.param([0.006] * 600, 8, [0, 2, 3, 3], id="three take 20 ms"),
        pytest.param([0.05] * 600, 8, [2, 2, 2, 2], id="slow"),
        pytest.param([0.0001] * 50, 8, [2, 2, 2, 2], id="too few attempts to tell"),
        pytest.param([0.0001] * 600 + [5], 8, [2, 2, 2, 2], id="slow once"),
        pytest.param([0, -1, float("nan")] * 200, 8, [2, 2, 2, 2], id="not told"),
    ],
)
def test_quick_tasks_go_to_one_worker_together_and_others_are_spread(
    cluster, handler, durations, width, shares
):
    cluster.start(wide(len(durations), handler=handler))
    tasks = []
    while len(tasks) < len(durations):
        tasks += cluster.raw.lease_all(handler, wait=60)
    report = cluster.raw.successes(tasks)
    for result, seconds in zip(report.results, durations, strict=True):
        result.busy_seconds = seconds
    cluster.raw.work.ReportResults(report)

    assert shares_of_idle_workers(cluster, handler, width) == shares


def test_a_python_worker_says_how_long_its_handlers_took(cluster, handler):
    @cluster.handler(name=handler)
    async def quick():
        pass

    worker = cluster.serve()
    cluster.start(wide(1_000, handler=handler)).wait(60)
    worker.stop()
    wait_until(lambda: not serving(cluster, handler))

    assert max(shares_of_idle_workers(cluster, handler, 4)) > 1


def test_a_handler_with_slots_of_its_own_is_served_by_a_worker_that_is_always_full(cluster):
    served = Counter()

    @cluster.handler
    async def plenty():
        served["plenty"] += 1

    @cluster.handler(slots=1)
    async def scarce():
        return served["plenty"]

    cluster.serve(slots=2)
    cluster.start(wide(5_000, handler="plenty"))
    wait_until(lambda: served["plenty"])
    assert cluster.start(scarce).result(60) < 5_000


def test_a_wide_runs_context_is_sent_once_in_a_reply_and_never_to_a_handler_that_cannot_read_it(cluster):
    cluster.start(wide(3, values={"k": 1}, secrets={"s": "hush"}))
    request = wire.LeaseRequest(worker_id="w", handlers=[{"name": "h"}], max_tasks=2, shares_contexts=True)
    first, second = cluster.raw.work.Lease(request).tasks
    (third,) = cluster.raw.lease_all(input_only=True)

    assert (first.values_json, first.secrets_json) == ({"k": "1"}, {"s": '"hush"'})
    assert (second.HasField("same_context"), second.same_context, second.values_json) == (True, 0, {})
    assert (third.HasField("same_context"), third.values_json, third.secrets_json) == (False, {}, {})


def test_attempts_that_were_sent_one_context_each_have_their_own_copy(cluster):
    @cluster.handler
    async def add(ctx: Context):
        ctx.values["seen"].append(ctx.stage)
        return ctx.values["seen"]

    runs = [cluster.client.start(wide(3, name, "add", values={"seen": [name]})) for name in "ab"]
    cluster.serve()
    for name, run in zip("ab", runs, strict=True):
        assert [stage.output for stage in run.wait(60).stages.values()] == [
            [name, f"{name}{n}"] for n in range(3)
        ]

"""A stage with a queue goes only to the workers that list it, and says so while there is none."""

import pytest

from lib.processes import wait_until
from perdure import App, Context, InvalidRequest, Pipeline, Policy, Retry, Stage, Worker, workflow
from perdure.testing import Environment
from perdure.v1.worker_service_pb2 import LeaseRequest
from tests.support.cluster import on_postgresql
from tests.support.raw import stage

app = App()


@app.handler
def anywhere(ctx: Context) -> str:
    return ctx.worker_queue


@app.handler(queue="gpu")
def train(ctx: Context) -> str:
    return ctx.worker_queue


@app.workflow
async def by_object() -> str:
    return await train()


@app.workflow
async def by_name() -> str:
    return await workflow.call("train")


@app.workflow
async def with_option() -> str:
    return await anywhere.options(queue="gpu")()


@app.workflow
async def on_one_host() -> list[str]:
    here = await anywhere()
    await workflow.wait_for_signal("go")
    return [here, *[await anywhere.options(queue=here, retry=Retry(3))() for _ in range(5)]]


def worker_of(queue):
    return queue.removeprefix("worker:").partition("/")[0]


def reason(run, part):
    return wait_until(lambda: part in (text := run.view().waiting_on) and text, f"the run to say {part!r}")


def test_work_with_a_queue_waits_for_a_worker_that_lists_it_however_it_was_started(cluster, serving, page):
    works = [train, "train", Pipeline("p").stage("s", anywhere, queue="gpu"), by_object, by_name, with_option]
    with serving(app, "plain"):
        runs = [cluster.client.start(work) for work in works]
        for run in runs:
            reason(run, "; start one with --queue 'gpu'")
        assert "no worker serves handler 'train' on queue 'gpu'" in runs[0].view().waiting_on
        assert worker_of(cluster.client.start(anywhere).result(30)) == "plain"
        assert 'perdure_queue_depth{handler="train",queue="gpu"} 2.0' in page("/metrics")
        assert all("queue: gpu" in page(path) for path in ("/", "/workers"))

        with serving(app, "big", queues=["gpu", "other"]):
            assert [worker_of(run.result(30)) for run in runs] == ["big"] * len(works)
            assert {each.id: each.queues for each in cluster.client.workers()}["big"] == ["gpu", "other"]
            assert "queue: gpu" in cluster.cli("workers").stdout


def test_a_worker_with_queues_also_takes_stages_with_none_and_a_stage_can_replace_the_default(
    cluster, serving
):
    with serving(app, "disk", queues="disk"):
        runs = [
            cluster.client.start(work) for work in (anywhere, Pipeline("p").stage("s", train, queue="disk"))
        ]
        assert [worker_of(run.result(30)) for run in runs] == ["disk"] * 2


def test_the_command_line_lists_queues(cluster):
    cluster.worker_process("--queue", "a", "--queue", "b")
    assert wait_until(lambda: [each.queues for each in cluster.client.workers() if "a" in each.queues]) == [
        ["a", "b"]
    ]


def test_steps_in_a_workers_own_queue_all_run_there(cluster, serving):
    with serving(app, "one"), serving(app, "two", queues="*"), serving(app, "three"):
        runs = [cluster.client.start(on_one_host) for _ in range(6)]
        for run in runs:
            run.signal("go")
        assert [len(set(run.result(30))) for run in runs] == [1] * 6


@pytest.mark.slow
def test_they_fail_once_that_worker_has_been_gone_for_a_lease_period_but_not_while_it_is_busy(
    own_cluster, serving
):
    cluster = own_cluster(lease_seconds=1)
    with serving(app, "first", on=cluster):
        run = cluster.client.start(on_one_host)
        reason(run, "signal 'go'")
    busy_queue, offers = "worker:busy/1", [{"name": "anywhere"}]
    waiting = cluster.client.start(Pipeline("p").stage("s", anywhere, queue=busy_queue))

    def has_ended():
        cluster.raw.work.Lease(
            LeaseRequest(wait_seconds=0, worker_id="busy", handlers=offers, queues=[busy_queue], max_tasks=0)
        )
        return run.view().is_terminal

    with serving(app, "first", on=cluster, queues="*"):
        run.signal("go")
        wait_until(has_ended, "the run to fail")
    view = run.view()
    assert (view.error.code, view.stages["anywhere#2"].attempts) == ("WORKER_GONE", [])
    assert "waiting for a free worker" in waiting.view().waiting_on


@pytest.mark.slow
def test_a_queue_outlasts_a_restart_a_pause_and_a_rerun(own_cluster, serving):
    cluster = own_cluster()
    run = cluster.client.start(
        Pipeline("p").stage("a", train, depends_on=[]).stage("b", train, depends_on=[])
    )
    run.pause()
    run.resume()
    cluster.server.kill()
    cluster.server.start()
    with serving(app, "plain", on=cluster):
        with serving(app, "big", on=cluster, queues="gpu"):
            assert worker_of(run.result(30)) == "big"
        run.rerun("b")
        reason(run, "on queue 'gpu'")


def test_a_policy_limits_a_handler_across_its_queues_and_an_unserved_queue_holds_up_no_other(cluster):
    cluster.client.policies.put(Policy("one", handler="limited", concurrency=1))
    try:
        for queue in ("unserved", "a", "b", "a", ""):
            cluster.raw.start(stage("s", handler="limited", queue=queue))
        request = LeaseRequest(
            wait_seconds=0, worker_id="w", handlers=[{"name": "limited"}], queues=["a", "b"], max_tasks=9
        )
        for _ in range(4):
            (task,) = wait_until(lambda: list(cluster.raw.work.Lease(request).tasks))
            assert not cluster.raw.work.Lease(request).tasks
            cluster.raw.succeed(task)
    finally:
        cluster.client.policies.delete("one")


@on_postgresql
def test_a_worker_on_another_server_gets_the_stages_of_its_queues(own_cluster, serving):
    first, second = own_cluster(), own_cluster()
    with serving(app, "plain", on=first), serving(app, "big", on=second, queues="gpu"):
        assert [worker_of(first.client.start(by_object).result(30)) for _ in range(3)] == ["big"] * 3


def test_many_short_lived_queues_are_all_served(cluster):
    cluster.serve(app, queues="*")
    for batch in range(5):
        stages = [
            Stage(f"s{number}", anywhere, queue=f"q{batch}.{number}", depends_on=[]) for number in range(90)
        ]
        assert cluster.finish(Pipeline("p").add(*stages)).status == "COMPLETED"


def test_an_environment_serves_every_queue():
    with Environment(app) as env:
        run = env.client.start(on_one_host)
        env.advance(3600)
        run.signal("go")
        assert (
            len({*run.result(30), env.client.start(by_name).result(30), env.client.start(train).result(30)})
            == 1
        )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Stage("s", "h", queue=" "), "queue must not be blank"),
        (lambda: Stage("s", "h", queue=7), "queue must be a string"),
        (lambda: Stage("s", "h", queue="*"), "only a worker can list"),
        (lambda: App().handler(queue="x" * 101)(len), "over the limit of 100 bytes"),
        (lambda: Worker(app, queues=["worker:a/1"]), "are workers' own"),
        (lambda: Worker(app, queues=map(str, range(100))), "over the limit of 99"),
        (lambda: Worker(app, queues="gpu,disk"), "has a comma"),
    ],
    ids=range(7),
)
def test_a_bad_queue_is_refused_where_it_is_named(make, message):
    with pytest.raises(InvalidRequest, match=message):
        make()


def test_the_server_refuses_bad_queues_and_takes_the_longest_names(cluster):
    with pytest.raises(Exception, match="control character"):
        cluster.raw.start(stage("s", queue="a\x1fb"))
    with pytest.raises(Exception, match="queue does not go with a built-in wait"):
        cluster.raw.start({"name": "s", "sleep_seconds": 1, "queue": "a"})
    longest = "".join(chr(0x20000 + 97 * number) for number in range(200))
    assert cluster.raw.start(stage("s", handler=longest, queue=longest[:25])).run_id

"""A new run takes the highest version of its workflow, and an open run stays on its own."""

import json

import pytest

from lib.processes import wait_until
from perdure import App, Failure, HistoryMismatch, InvalidRequest, Retry, VersionView, workflow
from perdure.testing import Environment, replay
from tests.support.cluster import perdure

ONLY_SECOND = """
from perdure import App

app = App()

@app.workflow(version=2)
async def versioned() -> None: ...
"""


def app_with(*versions):
    made = App()

    @made.handler
    def echo(text: str) -> str:
        return text

    for version in versions:
        _add(made, echo, version)
    return made


def _add(app, echo, version):
    @app.workflow(name="versioned", version=version)
    async def versioned() -> str:
        await echo(f"step of {version}")
        if await workflow.wait_for_signal("go") == "again":
            workflow.continue_as_new()
        return await echo(f"version {version}")


def started(cluster):
    return waiting(cluster.client.start("versioned"))


def waiting(run):
    wait_until(lambda: "signal 'go'" in run.view().waiting_on, "the run to wait for its signal")
    return run


def finished(run):
    run.signal("go")
    return run.result(30)


def versions(cluster):
    return [each for each in cluster.client.versions() if each.workflow == "versioned"]


def test_open_runs_stay_on_their_version_and_new_ones_take_the_highest(cluster, serving, page):
    with serving(app_with(1), "old"):
        staying, continuing = started(cluster), started(cluster)
    with serving(app_with(2, 1, 3), "new"):
        fresh = started(cluster)
        wait_until(lambda: [each.workers for each in versions(cluster)] == [1, 1, 1])
        assert versions(cluster) == [
            VersionView("versioned", 1, open_runs=2, workers=1, can_be_deleted=False),
            VersionView("versioned", 2, open_runs=0, workers=1, can_be_deleted=True),
            VersionView("versioned", 3, open_runs=1, workers=1, can_be_deleted=False),
        ]
        rows = [line.split(None, 4) for line in cluster.cli("versions").stdout.splitlines()]
        assert ["versioned", "2", "0", "1", "can be deleted"] in rows
        assert "It can be deleted." in page("/workers")

        continuing.signal("go", "again")
        assert [finished(each) for each in (staying, continuing, fresh)] == [
            "version 1",
            "version 3",
            "version 3",
        ]
        assert [each.can_be_deleted for each in versions(cluster)] == [True, True, False]


@pytest.mark.parametrize(("has", "lacks"), [(1, 2), (2, 1)])
def test_a_run_whose_version_no_worker_has_waits_and_says_which(cluster, serving, has, lacks):
    with serving(app_with(has), "with"):
        run = started(cluster)
    with serving(app_with(lacks), "without"):
        run.signal("go")
        missing = (
            f"no worker serves version {has} of workflow 'versioned'; the workers have only version {lacks}"
        )
        wait_until(lambda: missing in run.view().waiting_on)
        assert finished(started(cluster)) == f"version {lacks}"
        assert "no worker has it" in cluster.cli("versions").stdout

        with serving(app_with(has), "with"):
            assert run.result(30) == f"version {has}"
    assert "STALLED" not in [each.outcome for each in run.view().stages["versioned"].attempts]


def test_a_replay_uses_the_version_of_the_run_and_fails_if_that_is_gone(cluster, serving):
    with serving(app_with(1), "old"):
        first = started(cluster)
    with serving(app_with(1, 2), "new"):
        second = started(cluster)

    for run in (first, second):
        replay(app_with(1, 2, 3), json.loads(json.dumps(run.history())))
    with pytest.raises(HistoryMismatch, match="no longer has version 2 of workflow 'versioned'"):
        replay(app_with(1, 3), second.history())

    (cluster.folder / "later.py").write_text(ONLY_SECOND)
    checked = perdure("replay", "later:app", "--address", cluster.address, cwd=cluster.folder)
    assert f"{first.id}: the app no longer has version 1" in checked.stdout
    assert checked.returncode == 1


def test_each_version_has_its_own_options_and_a_retry_stays_on_it_but_a_fresh_start_does_not(timed):
    tries = []

    @timed.handler
    def work(version: int) -> int:
        tries.append(version)
        if len(tries) == 1:
            raise Failure("once")
        return version

    @timed.app.workflow(name="job", retry=Retry(1, interval=100))
    async def first() -> int:
        return await work(1)

    run_id = timed.start(first).id

    @timed.app.workflow(name="job", version=2, timeout=1)
    async def second() -> int:
        return await work(2)

    timed.restart(after=1)
    run = timed.client.get_run(run_id)
    assert run.result(30) == 1
    run.rerun("job")
    assert (run.result(30), tries) == (2, [1, 1, 2])


def test_a_workflow_with_slots_and_two_versions_keeps_its_slots(timed):
    for version in (1, 2):

        @timed.app.workflow(name="capped", version=version, slots=2)
        async def capped() -> None: ...

    assert [timed.start("capped").wait(30).status for _ in range(4)] == ["COMPLETED"] * 4


def test_versions_may_be_in_included_apps_and_an_override_replaces_them_all():
    app = App()
    app.include(app_with(1))
    _add(app, app.handlers["echo"], 2)
    assert app.handlers["versioned"].version == 2
    with Environment(app, overrides={"versioned": lambda: "fake"}) as env:
        assert env.client.start("versioned").result(30) == "fake"


def test_two_workflows_with_one_name_and_version_are_refused_when_they_are_defined():
    async def other() -> None: ...

    app = app_with(1, 2)
    with pytest.raises(InvalidRequest, match="named 'versioned' with version 2"):
        app.workflow(name="versioned", version=2)(other)
    with pytest.raises(InvalidRequest, match="already a handler named 'echo'"):
        app.workflow(name="echo", version=2)(other)
    with pytest.raises(InvalidRequest, match="already a handler named 'versioned'"):
        app_with(2).handler(name="versioned")(other)
    (alone := App()).workflow(name="versioned", version=2)(other)
    with pytest.raises(InvalidRequest, match="with version 2"):
        app.include(alone)


@pytest.mark.parametrize(
    "options", [{"version": 0}, {"version": "2"}, {"version": 2**40}, {"on_error": "retry"}], ids=str
)
def test_a_bad_option_is_refused_by_name(options):
    async def other() -> None: ...

    with pytest.raises(InvalidRequest, match=f"{next(iter(options))} must be"):
        App().workflow(**options)(other)

"""A workflow goes to a worker whose code fits it, waits for a fix if it is told to, and calls its own handlers."""

import asyncio
import threading
from functools import partial

import pytest

from lib.processes import wait_until
from perdure import App, Failure, HistoryMismatch, workflow
from perdure.testing import replay
from tests.support.cluster import outcomes, stage_when


def app_of(release):
    """Each release asks for another first step, so that no release can replay the runs of another."""
    app = App()

    @app.handler
    def echo(text: str) -> str:
        return text

    @app.workflow
    async def changing() -> str:
        await echo(release)
        while await workflow.wait_for_signal("go") != "end":
            workflow.values["turns"] = workflow.values.get("turns", 0) + 1
        return release

    return app


def turns(run):
    return [(each.worker, each.outcome) for each in run.view().stages["changing"].attempts]


def take_turn(run):
    before = run.view().values.get("turns", 0)
    run.signal("go")
    seen = set()
    wait_until(
        lambda: (
            seen.add((view := run.view()).stages["changing"].status) or view.values.get("turns", 0) > before
        )
    )
    return seen


def waiting_run(cluster):
    run = cluster.client.start("changing")
    wait_until(lambda: "signal 'go'" in run.view().waiting_on)
    return run


@pytest.mark.slow
def test_a_run_goes_at_once_to_the_code_that_fits_and_keeps_to_it(cluster, serving):
    with serving(app_of("old"), "first"):
        runs = [waiting_run(cluster) for _ in range(4)]
    with (
        serving(app_of("new"), "new-1"),
        serving(app_of("new"), "new-2"),
        serving(app_of("newer"), "newer"),
    ):
        for name in ("old-1", "old-2"):
            with serving(app_of("old"), name):
                assert "STALLED" not in {
                    status for run in runs for _ in range(3) for status in take_turn(run)
                }

    for run in runs:
        stalled_on = [worker.partition("-")[0] for worker, outcome in turns(run) if outcome == "STALLED"]
        assert len(stalled_on) == len(set(stalled_on))
    assert any("STALLED" in outcomes(run.view().stages["changing"]) for run in runs)


def test_a_run_is_stalled_only_while_no_connected_worker_fits(cluster, serving):
    with serving(app_of("old"), "old"):
        run = waiting_run(cluster)
    with serving(app_of("new"), "new"):
        run.signal("go")
        assert "does not fit its history" in stage_when(run, "changing", "STALLED").waiting_on
        with serving(app_of("old"), "back"):
            wait_until(lambda: run.view().values.get("turns") == 1)

        # The run keeps away from the new code, until no other is left.
        run.signal("go", "end")
        stage_when(run, "changing", "STALLED")
        with serving(app_of("old"), "back again"):
            assert run.result(30) == "old"


def test_a_worker_that_fits_wakes_a_stalled_run_without_waiting_for_its_next_try(timed):
    timed.app = app_of("old")
    run_id = timed.start("changing").id
    timed.app = app_of("new")
    timed.restart(after=1)
    timed.client.get_run(run_id).signal("go", "end")
    timed.advance(600)

    timed.app = app_of("old")
    timed.restart(after=0)
    run, now = timed.client.get_run(run_id), timed.env.now
    wait_until(lambda: run.view().is_terminal)
    assert (run.view().status, timed.env.now) == ("COMPLETED", now)


def test_workers_whose_code_looks_the_same_are_tried_one_by_one(cluster, serving):
    def app_with_setting(setting):
        app = App()
        app.handler(name="echo")(lambda text: text)

        @app.workflow
        async def changing() -> None:
            await workflow.call("echo", setting["release"])
            while await workflow.wait_for_signal("go") != "end":
                workflow.values["turns"] = workflow.values.get("turns", 0) + 1

        return app

    with serving(app_with_setting({"release": "old"}), "first"):
        runs = [waiting_run(cluster) for _ in range(4)]
    with (
        serving(app_with_setting({"release": "new"}), "new"),
        serving(app_with_setting({"release": "old"}), "old"),
    ):
        assert "STALLED" not in {status for run in runs for status in take_turn(run)}
    assert any(("new", "STALLED") in turns(run) for run in runs)


class TestOnError:
    def deploy(self, timed, body, **options):
        timed.app, self.steps = App(), getattr(self, "steps", [])

        @timed.app.handler
        def step(name: str) -> str:
            self.steps.append(name)
            return name

        @timed.app.workflow(**{"on_error": "stall"} | options)
        async def careful() -> str:
            await step("first")
            return await body(step)

        if "env" in vars(timed):
            timed.restart(after=1)

    async def typo(self, step):
        return await step({"name": "second"}["nmae"])

    async def typo_in_a_group(self, step):
        async with asyncio.TaskGroup() as group:
            group.create_task(self.typo(step))

    async def typo_in_a_task(self, step):
        self.task = asyncio.create_task(self.typo(step))
        await asyncio.sleep(0)
        return "unnoticed"

    async def bad_result(self, step):
        return object()

    @pytest.mark.parametrize("bug", ["typo", "typo_in_a_group", "typo_in_a_task", "bad_result"])
    @pytest.mark.slow
    def test_a_bug_waits_for_its_fix_and_the_run_still_takes_signals(self, timed, bug):
        self.deploy(timed, getattr(self, bug))
        run = timed.start("careful")
        timed.advance(3600)
        view = run.view()
        assert (view.status, view.stages["careful"].status) == ("RUNNING", "STALLED")
        assert ("output" if bug == "bad_result" else "raised KeyError: 'nmae'") in view.waiting_on
        if bug != "bad_result":
            with pytest.raises(HistoryMismatch, match="raised KeyError"):
                replay(timed.app, run.history())
        run.signal("go", "second")

        async def fixed(step):
            return await step(await workflow.wait_for_signal("go"))

        self.deploy(timed, fixed)
        assert (timed.client.get_run(run.id).result(30), self.steps) == ("second", ["first", "second"])

    def test_without_the_option_a_bug_fails_the_run(self, timed):
        self.deploy(timed, self.typo, on_error="fail")
        assert timed.start("careful").wait(30).error.code == "UNHANDLED_EXCEPTION"

    def test_a_failure_still_fails_the_run(self, timed):
        async def refuse(step):
            raise Failure("no", "REFUSED")

        self.deploy(timed, refuse)
        assert timed.start("careful").wait(30).error.code == "REFUSED"

    def test_code_that_has_compensated_for_a_bug_fails(self, timed):
        async def undoing(step):
            try:
                return await self.typo(step)
            except Exception:
                await step("undo")
                raise

        self.deploy(timed, undoing)
        assert (timed.start("careful").wait(30).status, self.steps) == ("FAILED", ["first", "undo"])

    def test_a_cancel_ends_the_wait_for_a_fix(self, timed):
        self.deploy(timed, self.typo)
        run = timed.start("careful")
        run.cancel()
        assert run.wait(30).status == "CANCELLED"

    def test_so_does_the_timeout(self, timed):
        self.deploy(timed, self.typo, timeout=100)
        assert timed.start("careful").wait(30).error.code == "TIMEOUT"


def service(name, *, has_handler=True, queue=None):
    app = App()

    # A handler with `slots` is never run as a local step.
    @(app if has_handler else App()).handler(slots=9, queue=queue)
    def notify() -> str:
        return name

    @app.workflow(name=name)
    async def flow() -> list[str]:
        await workflow.wait_for_signal("go")
        return list(await asyncio.gather(*(notify() for _ in range(6))))

    return app


def finished(run):
    run.signal("go")
    return set(run.result(30))


def test_a_workflow_that_calls_its_own_handler_gets_its_own_and_the_clash_is_shown(cluster, serving, page):
    with serving(service("billing"), "billing"), serving(service("shipping"), "shipping"):
        for name in ("billing", "shipping") * 2:
            assert finished(cluster.client.start(name)) == {name}
        clashes = {each.id: list(each.clashes) for each in cluster.client.workers()}
        assert clashes["billing"] == clashes["shipping"] == ["notify"]
        assert "and another function on other workers" in page("/workers")
        assert "different functions under these names: notify" in cluster.cli("workers").stderr


def test_so_does_one_whose_handler_has_a_default_queue(cluster, serving):
    with serving(service("shipping", queue="io"), "shipping", queues="io"):
        with serving(service("billing", queue="io"), "billing"):
            run = cluster.client.start("billing")
            run.signal("go")
            wait_until(lambda: "as its workflow's service defines it" in run.view().waiting_on)
        with serving(service("billing", queue="io"), "billing", queues="io"):
            assert set(run.result(30)) == {"billing"}


class Sender:
    def __init__(self, number):
        self.number = number

    def send(self):
        return self.number


@pytest.mark.parametrize(
    "bind", [lambda n: Sender(n).send, lambda n: partial(lambda number: number, n), lambda n: lambda: n]
)
def test_functions_that_differ_only_in_what_they_are_bound_to_are_told_apart(cluster, serving, bind):
    mine, theirs = App(), App()
    theirs.handler(name="send")(bind(2))
    send = mine.handler(name="send")(bind(1))

    @mine.workflow
    async def sending() -> list[int]:
        return list(await asyncio.gather(*(send() for _ in range(8))))

    with serving(theirs, "theirs"), serving(mine, "mine"):
        assert cluster.client.start(sending).result(30) == [1] * 8


def test_a_child_workflow_stalls_although_another_service_has_its_name(cluster, serving):
    mine, theirs = App(), App()

    @theirs.workflow(name="child")
    async def other() -> None: ...

    @mine.workflow(on_error="stall")
    async def child() -> None:
        raise KeyError

    @mine.workflow
    async def parent() -> None:
        await child()

    with serving(theirs, "theirs"), serving(mine, "mine"):
        assert "raised KeyError" in stage_when(cluster.client.start(parent), "child", "STALLED").waiting_on


def test_two_releases_of_one_service_are_no_clash(cluster, serving):
    with serving(app_of("old"), "old"), serving(app_of("new"), "new"):
        assert [each.clashes for each in cluster.client.workers() if each.id in ("old", "new")] == [{}, {}]


def test_a_handler_object_that_only_stands_for_another_service_reaches_it(cluster, serving):
    with serving(service("caller", has_handler=False), "caller"), serving(service("other"), "other"):
        assert finished(cluster.client.start("caller")) == {"other"}


def test_a_step_waits_while_its_service_is_down_and_follows_a_handler_that_moves(cluster, serving):
    before, is_running = App(), threading.Event()

    @before.handler(slots=1)
    async def notify() -> str:
        is_running.set()
        return await asyncio.Future()

    async def moving() -> str:
        return await notify()

    before.workflow(moving)
    with serving(before, "before"):
        run = cluster.client.start("moving")
        assert is_running.wait(30)

    with serving(service("other"), "other"):
        missing = "no worker serves handler 'notify' as its workflow's service defines it"
        wait_until(lambda: missing in run.view().waiting_on)
        (after := App()).workflow(moving)
        with serving(after, "after"):
            assert run.result(30) == "other"

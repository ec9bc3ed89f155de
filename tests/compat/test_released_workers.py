"""The first release's workers keep working with today's server, alone and beside today's workers."""

from contextlib import contextmanager

import pytest

from lib.processes import Worker, wait_until
from perdure import Pipeline, StageStatus
from tests.compat import fleet_app as code
from tests.compat.release import ROOT
from tests.compat.sessions import ending
from tests.support.cluster import stage_when, statuses

pytestmark = pytest.mark.slow

APP = "tests.compat.fleet_app:app"
ENDINGS = {
    "pipeline": ["COMPLETED", {"flaky": 2}],
    "signalled": ["COMPLETED", ["hello", "VALIDATION_ERROR", 5]],
    "compensating": ["CANCELLED", None],
    "shielding": ["CANCELLED", None],
    "cleaning_up": ["CANCELLED", None],
    "timing_out": ["COMPLETED", ["by asyncio", "as Failure"]],
    "overdue": ["FAILED", "TIMEOUT"],
    "retrying": ["COMPLETED", ["reserved", "charged"]],
    "failing": ["COMPLETED", ["reserved", "charged"]],
    "continuing": ["COMPLETED", 3],
    "parent": ["COMPLETED", ["quick", "slow", "late"]],
    "typed": ["COMPLETED", ["Approved", "+01:00"]],
}


@pytest.fixture
def serving(release, cluster):
    """Makes a block during which a "released" or a "current" worker serves the app."""

    @contextmanager
    def serve(which):
        is_released = which == "released"
        with (
            release.worker(APP, cluster.address)
            if is_released
            else Worker(APP, cluster.address, cwd=ROOT) as worker
        ):
            yield
            worker.stop()
            assert "Traceback" not in worker.output

    return serve


def awaited_approval(run, name):
    """Wait until the run asks for this approval, and return the name of its stage. Fail at once if the run stalls."""

    def find():
        stages = run.view().stages
        assert not [each.error for each in stages.values() if each.status is StageStatus.STALLED], (
            run.view().name
        )
        waiting = (key for key, each in stages.items() if each.status is StageStatus.WAITING_FOR_APPROVAL)
        return next((key for key in waiting if key.startswith(name)), None)

    return wait_until(find, f"approval {name!r} of {run.view().name}")


def start_all(client):
    pipeline = (
        Pipeline("pipeline")
        .stage("plan", code.plan)
        .approval("first")
        .stage("flaky", code.flaky)
        .approval("second")
        .stage("all", code.outputs, depends_on=["flaky"])
    )
    runs = {name: client.start(name) for name in ENDINGS if name not in ("pipeline", "continuing")}
    return runs | {"pipeline": client.start(pipeline), "continuing": client.start("continuing", 0)}


def logs(run):
    return [line.message for line in run.logs() if line.level == "INFO"]


@pytest.mark.parametrize(
    ("second", "third"), [("released", "released"), ("current", "released"), ("released", "current")]
)
def test_runs_that_a_released_worker_began_end_the_same_whichever_worker_goes_on(
    cluster, serving, second, third
):
    with serving("released"):
        runs = start_all(cluster.client)
        runs["signalled"].signal("early", "hello")
        runs["failing"].wait(60)
        first = {name: awaited_approval(run, "first") for name, run in runs.items() if name != "failing"}

    with serving(second):
        for name, stage in first.items():
            runs[name].approve(stage)
        runs["failing"].rerun()
        runs["signalled"].signal("amount", "a lot")
        runs["signalled"].signal("amount", 5)
        for name in ("cleaning_up", "compensating", "shielding"):
            stage_when(runs[name], "hang", lambda stage: stage.attempts)
            runs[name].cancel()
        second_approvals = {name: awaited_approval(run, "second") for name, run in runs.items()}

    with serving(third):
        for name, stage in second_approvals.items():
            runs[name].approve(stage)
        for run in runs.values():
            wait_until(
                lambda run=run: (view := run.view()).is_terminal or "STALLED" in statuses(view).values()
            )

    assert {name: ending(run) for name, run in runs.items()} == ENDINGS
    assert logs(runs["compensating"]) == ["reserved", "released", "refunded"]
    assert runs["pipeline"].view().stages["plan"].output == "opened [REDACTED]"
    for name in ("retrying", "failing"):
        reserved, first_key, second_key = logs(runs[name])
        assert (reserved, first_key) == ("reserved", second_key)


def test_both_workers_can_serve_the_same_handlers_at_once(cluster, serving):
    with serving("released"):
        runs = [(name, cluster.client.start(name)) for name in ("typed", "retrying", "timing_out") * 8]
        for _, run in runs:
            awaited_approval(run, "first")

        with serving("current"):
            for approval in ("first", "second"):
                for _, run in runs:
                    run.approve(awaited_approval(run, approval))
            assert [["COMPLETED", run.result(60)] for _, run in runs] == [ENDINGS[name] for name, _ in runs]


def test_a_released_worker_is_not_sent_a_history_that_a_current_worker_began(cluster, serving):
    with serving("current"):
        run = cluster.client.start("typed")
        awaited_approval(run, "first")

    with serving("released"):
        run.approve("first")
        stalled = stage_when(run, "typed", StageStatus.STALLED)
        assert "upgrade every worker that serves 'typed'" in stalled.error.message
        assert list(run.view().stages) == ["typed", "first"]

    with serving("current"):
        stage_when(run, "second", StageStatus.WAITING_FOR_APPROVAL)
        run.approve("second")
        assert run.result(60) == ["Declined", "Europe/Berlin"]

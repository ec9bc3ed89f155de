"""What a handler with `process=True` can do, and how its attempts end."""

import os
from unittest.mock import Mock

import psutil
import pytest

import perdure
from lib.processes import wait_until
from perdure import ErrorCode, Pipeline, RunFailed, Stage, StageStatus
from perdure.testing import Environment
from tests.support import process_app as handlers
from tests.support.cluster import stage_when
from tests.support.process_app import app, is_gone, processes_of, wait_until_gone


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    db = f"sqlite:///{tmp_path_factory.mktemp('db')}/perdure.db"
    with perdure.embedded(app, db, http="127.0.0.1:0", drain_seconds=0) as made:
        yield made


@pytest.mark.parametrize("text", ["false", "True", ""])
def test_a_text_is_not_taken_for_a_flag(text):
    with pytest.raises(perdure.InvalidRequest, match="process must be True or False, not '"):
        perdure.App().handler(process=text)(handlers.double.fn)
    with pytest.raises(perdure.InvalidRequest, match="run_if_failed must be True or False"):
        Stage("s", "h", run_if_failed=text)


def test_a_child_is_reused_and_has_its_own_state_and_middleware(client):
    first, second = (client.start(handlers.locate).result(60) for _ in range(2))

    assert first.pid == second.pid == first.state["pid"] != os.getpid()
    assert (second.state["calls"] - first.state["calls"], first.caller) == (1, "middleware")


def test_a_context_that_outlives_its_handler_refuses_a_chunk(client):
    assert client.start(handlers.emit_through_the_last_context).result(60) == "kept"
    with pytest.raises(RunFailed, match=r"ctx\.emit was called after the attempt"):
        client.start(handlers.emit_through_the_last_context).result(60)


def test_the_whole_context_works(client):
    pipeline = (
        Pipeline("all").stage("first", handlers.double, 5).stage("use", handlers.use_context, timeout=600)
    )
    run = client.start(pipeline, values={"total": 1, "spare": 0})
    view = run.wait(60)
    stage = view.stages["use"]

    assert stage.output["identity"] == [run.id, "use", "use_context", 1, stage.attempts[0].execution_id]
    assert f"/{run.id}/signals/go" in stage.output["url"]
    assert (stage.output["has_deadline"], stage.progress) == (True, {"done": 1})
    assert view.values == {"total": 11, "token": "[REDACTED]"}
    assert (view.stages["spawned"].output, view.stages["appended"].output) == (4, 6)
    assert [line.message for line in run.logs()] == ["the token is [REDACTED]"]
    assert [chunk.value for chunk in run.stream()] == ["chunk"]


@pytest.mark.slow
def test_outputs_that_come_in_pages_are_read(client):
    parts = [Stage(f"part-{number}", handlers.pad, 10**6, depends_on=[]) for number in range(10)]
    assert client.start(Pipeline("large").add(*parts).stage("sum", handlers.measure)).result(60) == 10**7


def test_a_handler_asks_for_approval(client):
    run = client.start(handlers.ask)
    stage_when(run, "ask", StageStatus.WAITING_FOR_APPROVAL)
    run.approve("ask")
    assert run.result(60)["approved"]


def test_errors_are_reported_as_from_any_handler(client):
    declined, crashed = (client.start(handlers.fail, flag).wait(60) for flag in (True, False))

    error = declined.stages["fail"].error
    assert (error.code, error.message, error.details) == ("DECLINED", "No funds.", [1])
    error = crashed.stages["fail"].error
    assert (error.code, error.message) == (ErrorCode.UNHANDLED_EXCEPTION, "KeyError: 'lost'")
    assert "process_app.py" in error.traceback
    assert (declined.values, crashed.values) == ({"seen": True}, {})
    with pytest.raises(RunFailed, match="VALIDATION_ERROR"):
        client.start("double", "two").result(60)


def test_a_workflow_has_such_steps(client):
    assert client.start(handlers.pay, 3).result(60) == 12


def test_calls_run_side_by_side_in_no_more_children_than_the_slots(client, tmp_path):
    runs = [client.start(handlers.wait_for_file, str(tmp_path / "go")) for _ in range(5)]

    def begun():
        return [run for run in runs if run.view().stages["wait_for_file"].progress]

    wait_until(lambda: len(begun()) >= 2)
    assert len(begun()) == 2
    assert handlers.double.slots <= os.cpu_count()
    (tmp_path / "go").touch()
    assert len({run.result(60) for run in runs}) == 2


@pytest.mark.parametrize("how", ["SIGSEGV", "SIGKILL", "exited with code 3"])
def test_the_death_of_a_child_fails_only_its_attempt(client, tmp_path, how):
    bystander = client.start(handlers.wait_for_file, str(tmp_path / "go"))
    processes_of(bystander)
    stage = client.start(handlers.die_once, how).wait(60).stages["die_once"]
    (tmp_path / "go").touch()

    error = stage.attempts[0].error
    assert (error.code, how in error.message) == (ErrorCode.UNHANDLED_EXCEPTION, True), error.message
    assert stage.output is True
    assert len(bystander.wait(60).stages["wait_for_file"].attempts) == 1


def test_the_death_of_an_idle_child_fails_nothing(client):
    child = psutil.Process(client.start(handlers.locate).result(60).pid)
    keeper = child.parent()
    child.kill()
    wait_until_gone([keeper])
    assert len(client.start(handlers.locate).wait(60).stages["locate"].attempts) == 1


def test_a_cancel_kills_the_child_and_its_children(client):
    run = client.start(handlers.hang)
    processes = processes_of(run)
    run.cancel()
    wait_until_gone(processes)


def test_a_cancelled_handler_is_told_before_it_is_killed(client, tmp_path):
    run = client.start(handlers.tidy_up, str(tmp_path / "reason"))
    processes = processes_of(run)
    run.cancel()
    wait_until_gone(processes)
    assert (tmp_path / "reason").read_text() == "CANCELLED"


@pytest.mark.slow
def test_a_timeout_kills_the_child_and_its_children(client):
    client.start(handlers.double, 1).result(60)
    run = client.start(Pipeline("slow").stage("hang", handlers.hang, timeout=2))
    processes = processes_of(run)

    assert run.wait(60).stages["hang"].error.code == ErrorCode.TIMEOUT
    wait_until_gone(processes)


@pytest.mark.slow
def test_the_end_of_a_drain_kills_a_busy_child_and_lets_an_idle_one_leave_its_lifespan(tmp_path):
    with perdure.embedded(app, f"sqlite:///{tmp_path}/perdure.db", drain_seconds=0) as client:
        processes = processes_of(client.start(handlers.hang))
        idle = psutil.Process(client.start(handlers.leave_note, str(tmp_path / "left")).result(60))

    assert all(map(is_gone, [*processes, idle]))
    assert (tmp_path / "left").exists()


@pytest.mark.slow
def test_an_environment_uses_children_but_runs_overrides_in_the_test():
    fake = Mock(return_value=7)
    with Environment(app, overrides={handlers.double: fake}) as env:
        assert env.client.start(handlers.pay, 1).result(60) == 7
        assert env.client.start(handlers.locate).result(60).pid != os.getpid()
    assert fake.call_count == 2

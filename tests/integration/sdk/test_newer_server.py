"""A client reads the enum values that only a newer server knows, and never takes one for a known value."""

import pickle

import pytest

from perdure import AttemptOutcome, Client, Failure, PerdureError, Pipeline, RunStatus, StageStatus

UNKNOWN = "UNKNOWN_99"


def with_unknown_enums(message):
    for field, value in message.ListFields():
        if field.enum_type is not None and isinstance(value, int):
            setattr(message, field.name, 99)
        elif field.message_type is not None and not field.message_type.GetOptions().map_entry:
            for each in [value] if hasattr(value, "ListFields") else value:
                with_unknown_enums(each)
    return message


@pytest.fixture
def client(cluster, monkeypatch):
    """A client that finds the number 99 in every enum field of the server's replies."""
    with Client(cluster.address) as client:
        call = client._connection.call
        monkeypatch.setattr(client._connection, "call", lambda *args: with_unknown_enums(call(*args)))
        yield client


def test_a_run_that_ends_with_an_unknown_status_can_be_read_but_has_no_result(cluster, client):
    @cluster.handler
    def refuse(ctx):
        ctx.log.info("no")
        raise Failure("no", retryable=False)

    cluster.serve()
    run = client.start(refuse)
    view = run.wait(30)
    stage = view.stages["refuse"]

    values = [view.status, stage.status, stage.attempts[0].outcome, stage.error.disposition]
    assert values == [UNKNOWN] * 4
    assert not any(each.is_known for each in values)
    assert isinstance(stage.attempts[0].outcome, AttemptOutcome)
    assert view.is_terminal
    assert pickle.loads(pickle.dumps(view)) == view
    assert [each.status for each in run.watch()] == [UNKNOWN]
    assert [line.level for line in run.logs()] == [UNKNOWN]
    with pytest.raises(PerdureError, match=f"{UNKNOWN}.*upgrade the client"):
        run.result(30)


def test_an_open_run_with_an_unknown_status_is_waited_for(client):
    run = client.start(Pipeline("p").wait_for_signal("go"))
    assert run.signal("another") == UNKNOWN
    assert not run.view().is_terminal
    with pytest.raises(TimeoutError):
        run.result(0)


def test_a_schedule_with_unknown_choices_can_be_read(client):
    schedule = client.schedules.put("yearly", "h", cron="0 0 1 1 *", overlap="queue", catch_up="all")
    client.schedules.delete("yearly")
    assert (schedule.overlap, schedule.catch_up) == ("unknown_99", "unknown_99")


def test_an_unknown_value_is_no_member_and_a_misspelt_name_is_still_refused():
    assert StageStatus(UNKNOWN) not in list(StageStatus)
    assert RunStatus.RUNNING.is_known
    with pytest.raises(ValueError, match="FINISHED"):
        RunStatus("FINISHED")

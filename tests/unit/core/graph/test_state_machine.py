import pytest

from perdure import StageStatus
from perdure_server.core.graph import state_machine, transitions
from tests.support.core_script import Script


def test_every_status_has_a_row():
    assert state_machine.NEXT.keys() == set(StageStatus)


def test_every_status_can_be_reached_from_pending():
    reached = {StageStatus.PENDING}
    for _ in StageStatus:
        reached = reached.union(*(state_machine.NEXT[status] for status in reached))
    assert reached == set(StageStatus)


def test_an_illegal_change_raises_and_leaves_the_status_as_it_was():
    script = Script()
    script.execute("start first second")
    [run] = script.runs
    stage = run.stage_named("second")

    with pytest.raises(AssertionError, match="'second' cannot go from PENDING to STALLED"):
        transitions.move(run, stage, StageStatus.STALLED, script.ctx)
    assert stage.status is StageStatus.PENDING

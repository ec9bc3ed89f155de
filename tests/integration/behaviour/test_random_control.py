"""Random control actions on random graphs: no stage is ever left waiting for nothing."""

from contextlib import suppress
from random import Random

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure import Conflict, InvalidRequest, Stage
from perdure.v1 import worker_service_pb2 as wire
from tests.support.graphs import random_stages


class Operator:
    def __init__(self, timed, random):
        self.timed, self.raw, self.random = timed, timed.raw, random
        self.run = timed.client.get_run(self.raw.start(*random_stages(random, "s")).run_id)
        self.tasks = []
        self.view = self.run.view()

    def act(self):
        random, run = self.random, self.run
        name = random.choice(list(self.view.stages))
        actions = [
            *[self.work] * 7,
            lambda: run.rerun(name),
            lambda: run.rerun(name),
            lambda: run.skip(name),
            lambda: run.skip(name),
            lambda: run.approve(name),
            lambda: run.reject(name, "no"),
            lambda: run.signal("s"),
            lambda: run.append(
                Stage(f"x{self.view.version}", "h", depends_on=random.choice([None, [], [name]]))
            ),
            run.rerun,
            run.pause,
            run.resume,
            run.cancel,
            self.pass_time,
        ]
        with suppress(Conflict, InvalidRequest):
            random.choice(actions)()

    def work(self):
        random, raw = self.random, self.raw
        self.tasks += raw.lease_all()
        if not self.tasks:
            return

        task = random.choice(self.tasks)
        ended = [name for name, stage in self.view.stages.items() if stage.status.is_terminal]
        more = random_stages(random, f"{task.stage}.", ended or [task.stage])
        if random.random() < 0.2:
            with suppress(grpc.RpcError):
                raw.spawn(task, *more)
            return

        self.tasks.remove(task)
        outcomes = [{"failure": {}}, {"success": {"output_json": "1", "append": more}}, {"success": {}}]
        raw.report(task, **random.choice([*outcomes, {"success": {"await_approval": {}, "append": more}}]))

    def pass_time(self, seconds=20):
        """Advance the virtual clock. The clock stands still while any attempt runs, so release the attempts first."""
        results = [{"lease_token": task.lease_token, "released": {}} for task in self.tasks]
        self.raw.work.ReportResults(wire.ReportResultsRequest(results=results))
        self.timed.advance(seconds)

    def check(self):
        self.view = view = self.run.view()
        open_stages = [stage for stage in view.stages.values() if not stage.status.is_terminal]
        assert view.is_terminal == (not open_stages) == (view.waiting_on is None)
        assert (view.stage_count, view.open_stage_count) == (len(view.stages), len(open_stages))
        if view.status in ("COMPLETED", "FAILED"):
            assert (view.status == "FAILED") == any(
                stage.status == "FAILED" for stage in view.stages.values()
            )

        held = {task.stage for task in self.tasks if self.raw.heartbeat(task)[0].held}
        for stage in open_stages:
            assert stage.waiting_on
            assert (stage.status == "RUNNING") == (stage.name in held)
            assert stage.status != "SLEEPING" or stage.deadline
            assert stage.status != "RETRY_SCHEDULED" or stage.next_retry_at
            assert stage.status != "WAITING_FOR_SIGNAL" or not view.unread_signals
        assert not open_stages or any(stage.status != "PENDING" for stage in open_stages)

    def finish(self):
        """Give every waiting stage what it says that it waits for. That must be enough to end the run."""
        with suppress(Conflict):
            self.run.resume()

        for _ in range(3 * len(self.view.stages) + 3):
            self.pass_time(100)
            for task in self.raw.lease_all():
                self.raw.succeed(task, "done")
            self.check()
            if self.view.is_terminal:
                return

            for stage in self.view.stages.values():
                if stage.status == "WAITING_FOR_APPROVAL":
                    self.run.approve(stage.name)
                elif stage.status == "WAITING_FOR_SIGNAL":
                    self.run.signal("s")
        raise AssertionError(self.view.waiting_on)


@settings(max_examples=30)
@given(seed=st.integers(0, 2**32))
@pytest.mark.slow
def test_after_any_control_action_every_open_stage_waits_for_something_and_the_run_can_end(timed, seed):
    operator = Operator(timed, Random(seed))
    for _ in range(25):
        operator.act()
        operator.check()
    operator.finish()

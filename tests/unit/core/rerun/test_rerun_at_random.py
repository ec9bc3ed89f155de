"""Thousands of random lives of a run, on the pure core, which is quick enough to reach the rare ones."""

from contextlib import suppress
from random import Random

import pytest

from perdure import PerdureError
from perdure.v1.pipeline_pb2 import Pipeline, Stage
from perdure.v1.worker_service_pb2 import Notes, Result
from perdure_server.core.attempts import leases, results
from perdure_server.core.changes import Changes
from perdure_server.core.decision import DecisionContext
from perdure_server.core.ids import Ids
from perdure_server.core.policies.rules import Policies
from perdure_server.core.rerun import reruns, skipping
from perdure_server.core.runs import control, starting, timers
from perdure_server.core.waits import approvals, signal_delivery
from tests.support.graphs import random_stages


class Life:
    def __init__(self, seed):
        self.random = random = Random(seed)
        self.ctx = DecisionContext(
            1000.0, random, Ids(random), lease_seconds=1e6, awake_since=0, policies=Policies()
        )
        self.run = starting.start("app", Pipeline(name="p", stages=random_stages(random, "s")), self.ctx)
        self.leased = []

    def act(self):
        run, ctx, name = self.run, self.ctx, self.random.choice(list(self.run.by_name))
        ctx.now, ctx.changes = ctx.now + 0.01, Changes()
        depends_on = self.random.choice([None, [], [name]])
        actions = [
            *[self.work] * 9,
            *[lambda: skipping.skip(run, name, ctx)] * 2,
            *[lambda: approvals.decide(run, name, "", "because", ctx, approved=self.random.random() < 0.7)]
            * 3,
            *[lambda: signal_delivery.deliver(run, "s", "1", "", ctx)] * 2,
            lambda: self.rerun(name),
            lambda: self.rerun(""),
            lambda: control.extend(run, [Stage(name=f"x{ctx.now}", handler="h", depends_on=depends_on)], ctx),
            lambda: control.cancel(run, ctx),
            self.pass_time,
        ]
        with suppress(PerdureError):
            self.random.choice(actions)()

    def rerun(self, name):
        """And hold it to its preview."""
        run = self.run
        foreseen = reruns.preview_rerun(run, name, force=False)
        assert not self.ctx.changes.runs
        completed = {stage for stage in run.stages.values() if stage.status == "COMPLETED"}
        before = list(run.stages.values())

        reruns.rerun(run, name, self.ctx, force=False)
        assert foreseen.removed == [stage for stage in before if stage.removed]
        assert {stage for stage in completed if stage.status != "COMPLETED"} <= {
            *foreseen.reset,
            *foreseen.removed,
        }
        assert all(stage.began_at in (None, self.ctx.now) for stage in foreseen.reset)

    def work(self):
        run, random, ctx = self.run, self.random, self.ctx
        for stage in list(run.stages.values()):
            if stage.queued_at is not None and random.random() < 0.7:
                self.leased.append((stage.name, leases.grant(run, stage, "w", leases.Offer(), ctx)))
        if not self.leased:
            return

        name, token = random.choice(self.leased)
        ended = [stage.name for stage in run.stages.values() if stage.status.is_terminal]
        more = random_stages(random, f"{name}.", ended or [name])
        if random.random() < 0.2:
            results.spawn(run, token, [Stage(**each) for each in more], Notes(), ctx)
            return

        self.leased.remove((name, token))
        successes = [
            {"output_json": "1"},
            {"output_json": "1", "append": more},
            {"await_approval": {}, "append": more},
        ]
        outcome = random.choice([{"failure": {}}, *({"success": each} for each in successes)])
        results.report(run, token, Result(**outcome), "digest", ctx)

    def pass_time(self):
        self.ctx.now += 30
        for stage in list(self.run.stages.values()):
            timers.wake(self.run, stage, self.ctx)

    def check(self):
        run = self.run
        still_open = [stage for stage in run.stages.values() if not stage.status.is_terminal]
        assert (run.open_count, run.status.is_terminal) == (len(still_open), not still_open)
        assert not still_open or any(stage.status != "PENDING" for stage in still_open)
        if run.status == "COMPLETED":
            assert {stage.status for stage in run.stages.values()} <= {"COMPLETED", "SKIPPED"}

        ready = [stage for stage in still_open if stage.status == "READY"]
        assert not ready or any(stage.queued_at is not None for stage in ready)

        for stage in still_open:
            parent, awaited = run.parent_of(stage), list(run.at(stage.waits_for))
            assert parent is None or not parent.settled
            if stage.status == "PENDING":
                is_held = parent is not None and not stage.spawned and not parent.status.is_terminal
                assert is_held or not all(each.settled for each in awaited)
            else:
                assert all(each.status.is_terminal for each in awaited)


@pytest.mark.parametrize("batch", range(4))
def test_no_sequence_of_repairs_strands_a_stage_or_lets_one_run_early(batch):
    for seed in range(batch * 1_000, (batch + 1) * 1_000):
        life = Life(seed)
        try:
            for _ in range(45):
                life.act()
                life.check()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise

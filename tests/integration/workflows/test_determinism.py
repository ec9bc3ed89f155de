"""Whatever is evicted or lost, and whenever, a workflow comes to the same result and repeats no finished step."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from random import Random

import pytest

from perdure._worker.attempt import Attempt
from perdure._worker.workflows.turns import Turns
from perdure.testing import Environment, replay
from perdure.v1 import worker_service_pb2 as wire
from perdure.v1.pipeline_pb2 import Pipeline
from perdure_server.core.attempts import results
from perdure_server.core.attempts.tokens import Token
from perdure_server.core.changes import Changes
from perdure_server.core.decision import DecisionContext
from perdure_server.core.ids import Ids
from perdure_server.core.payloads import Payload
from perdure_server.core.policies.rules import Policies
from perdure_server.core.runs import control, starting, timers
from perdure_server.core.waits import signal_delivery
from perdure_server.core.workflows import history_pages
from perdure_server.engine.dispatch.task_requests import TaskRequest
from perdure_server.engine.dispatch.tasks import TaskBatch
from tests.support import programs
from tests.support.cluster import ROOT
from tests.support.raw import Raw
from tests.support.timed import START

HISTORIES = sorted(Path(__file__).with_name("histories").glob("*.json"))
# What the first release's SDK returns for those histories, as printed by replay_results.py.
RESULTS = Path(__file__).with_name("history_results.json")


class InMemory:
    """The server's core and the worker's turns, with no database or network between them."""

    def __init__(self, program, workers, loses_turns):
        self.chance = Random(0)
        self.ctx = DecisionContext(
            1e9, Random(0), Ids(Random(0)), lease_seconds=1e6, awake_since=0, policies=Policies()
        )
        self.workers, self.loses_turns = workers, loses_turns
        self.payloads, self.finished, self.running = {}, Counter(), {}

        first = {"name": "w", "handler": "interpret", "input_json": json.dumps(program)}
        self.run = starting.start("app", Pipeline(name="p", stages=[first]), self.ctx)

    def commit(self):
        changes, self.ctx.changes = self.ctx.changes, Changes()
        self.payloads |= changes.payloads | {
            key: self.payloads[copy.original] for key, copy in changes.copies.items()
        }

    def lease(self, stage, offer):
        hand = TaskBatch(TaskRequest("app", wire.LeaseRequest(worker_id="w", handlers=[offer])))
        hand.try_lease(self.run, stage, hand.task_request.handler_set.offer_for(stage), self.ctx)
        self.commit()
        (task,) = hand.tasks({key: self.payloads[key] for key in hand.payload_keys()}, "timeline")
        return Token.parse(task.lease_token), task

    def settle(self):
        """Take turns until no workflow is ready."""
        while stage := next(
            (s for s in self.run.stages.values() if s.status == "READY" and s.handler == "interpret"), None
        ):
            token, task = self.lease(stage, programs.interpret._offer)
            attempt = Attempt(task, lambda _: None)

            def read(request, stage=stage):
                cursor = (request.history.entries, request.history.steps)
                page = history_pages.page(self.run, stage, *cursor, max_bytes=300, at_least_one=True)
                return wire.ReadTaskResponse(records=page.records(self.payloads))

            result = self.chance.choice(self.workers).take(programs.interpret, attempt, read)
            assert not result.turn.stalled
            attempt.receipt.accepted = not (self.loses_turns and self.chance.random() < 0.4)
            results.report(
                self.run,
                token,
                result if attempt.receipt.accepted else wire.Result(released={}),
                "",
                self.ctx,
            )

    def act(self, random):
        run, ctx = self.run, self.ctx
        for stage in [each for each in run.stages.values() if each.queued_at and each.handler == "h"]:
            self.running[stage.name] = self.lease(stage, wire.HandlerOffer(name=stage.handler))

        choice = random.random()
        if choice < 0.7 and self.running:
            token, task = self.running.pop(random.choice(sorted(self.running)))
            outcome = (
                {"failure": {}} if random.random() < 0.2 else {"success": {"output_json": task.input_json}}
            )
            self.finished[task.input_json] += token.stage_in(run) is not None
            results.report(run, token, wire.Result(**outcome), "", ctx)
        elif choice < 0.85:
            signal_delivery.deliver(run, "s", str(run.signal_count), "", ctx)
        elif choice < 0.855:
            control.cancel(run, ctx)
        else:
            ctx.now += 5
            for stage in list(run.stages.values()):
                timers.wake(run, stage, ctx)

    def play(self, seed):
        random = Random(seed)
        for _ in range(3_000):
            # Often several things happen between two turns.
            if random.random() < 0.6:
                self.settle()
            if self.run.status.is_terminal:
                break
            self.act(random)
            self.commit()

        self.commit()
        for worker in self.workers:
            worker.close()
        assert self.run.status in ("COMPLETED", "CANCELLED")
        assert max(self.finished.values(), default=0) <= 1

        stages = [(stage.name, stage.status) for stage in self.run.stages.values()]
        return (
            self.payloads.get((self.run.id, 0, Payload.OUTPUT)),
            stages,
            self.run.context.values,
            self.run.unread_count,
        )


@pytest.mark.parametrize("batch", range(4))
@pytest.mark.slow
def test_random_workflows_come_out_the_same_however_they_are_interrupted(batch):
    for seed in range(batch * 40, (batch + 1) * 40):
        program = programs.random_program(Random(seed))
        uninterrupted = InMemory(program, [Turns(100)], loses_turns=False).play(seed)

        evicted_at_every_turn = InMemory(program, [Turns(0)], loses_turns=False)
        shared_and_crashing = InMemory(program, [Turns(100), Turns(100), Turns(1)], loses_turns=True)
        assert evicted_at_every_turn.play(seed) == uninterrupted, f"seed {seed}"
        assert shared_and_crashing.play(seed) == uninterrupted, f"seed {seed}"


def play_on_the_engine(seed, db, *, crashes):
    """Return the result and the history. With `crashes`, the server and worker are replaced after every action."""
    random, now, run_id, finished = Random(seed), START, None, Counter()
    while True:
        with Environment(programs.app, start=now, db=db) as env:
            raw = Raw(env.client.address)
            run = (
                env.client.get_run(run_id)
                if run_id
                else env.client.start(programs.interpret, programs.random_program(random, 2))
            )
            run_id = run.id
            env.advance()

            while not run.view().is_terminal:
                act_on_the_engine(env, raw, run, random, finished)
                if crashes:
                    break
            else:
                assert set(finished.values()) <= {1}
                return run.result(), run.history()
            raw.close()
            now = env.now


def act_on_the_engine(env, raw, run, random, finished):
    tasks = sorted(raw.lease_all(), key=lambda task: task.stage)
    chosen = random.choice([*tasks, *tasks, "signal", "time"])
    for task in tasks:
        if task is not chosen:
            raw.report(task, released={})

    if chosen == "signal":
        run.signal("s", random.randrange(100))
    elif chosen != "time":
        finished[chosen.input_json] += 1
        raw.succeed(chosen, json.loads(chosen.input_json))
    env.advance(5 if chosen == "time" else 0)


@pytest.mark.parametrize("seed", range(3))
def test_on_the_real_engine_a_crash_at_every_point_changes_nothing(new_db, seed, tmp_path):
    result, recorded = play_on_the_engine(seed, new_db(), crashes=False)
    assert play_on_the_engine(seed, new_db(), crashes=True)[0] == result
    replay(programs.app, recorded)


@pytest.mark.parametrize("hash_seed", ["1", "4242"])
def test_recorded_histories_replay_to_the_recorded_results_under_another_hash_seed(hash_seed):
    replayed = subprocess.run(
        [sys.executable, "-m", "tests.integration.workflows.replay_results", *HISTORIES],
        env={**os.environ, "PYTHONHASHSEED": hash_seed},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )

    assert replayed.stderr == ""
    assert json.loads(replayed.stdout) == json.loads(RESULTS.read_text())
    assert len(HISTORIES) >= 4

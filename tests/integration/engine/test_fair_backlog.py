"""The commit loop serves callers round-robin, however much one of them has sent.

These tests call the engine directly.
"""

import gc
import weakref
from random import Random

import pytest

from perdure._shared.errors import Overloaded
from perdure.v1 import run_service_pb2 as wire
from perdure.v1.schedule_service_pb2 import PutScheduleRequest, TriggerScheduleRequest
from perdure.v1.worker_service_pb2 import HeartbeatRequest, LeaseRequest, ReportResultsRequest
from perdure_server.engine.bounds import Bounds
from perdure_server.engine.commands.base import Withdraw
from perdure_server.engine.commands.control_commands import Pause, Signal
from perdure_server.engine.commands.run_commands import AwaitRun, Start
from perdure_server.engine.commands.schedule_commands import Put, Trigger
from perdure_server.engine.commands.worker_commands import Heartbeat, Lease, Report
from perdure_server.engine.dispatch.task_requests import TaskRequest
from perdure_server.engine.engine import Engine
from perdure_server.store.database import Database


@pytest.fixture
def engine(db):
    database = Database(db)
    yield Engine(database, 30, Random(0))
    database.close()


def sent_by(fairness_key, command):
    command.fairness_key = fairness_key
    return command


def start(stages):
    pipeline = {"name": "p", "stages": [{"name": f"s{number}", "handler": "h"} for number in range(stages)]}
    return Start("app", wire.StartRunRequest(pipeline=pipeline))


def test_a_small_start_does_not_wait_behind_another_callers_many(engine):
    heavy = [sent_by("heavy", start(800)) for _ in range(10)]
    answered = list(engine.run_once(heavy, now=1))
    assert 0 < len(answered) < 5

    small = sent_by("small", start(1))
    answers = engine.run_once([small], now=2)
    assert small in answers

    answered += [each for each in answers if each is not small]
    while len(answered) < len(heavy):
        answered += engine.run_once([], now=3)
    assert answered == heavy


def test_one_callers_signals_keep_their_order_across_transactions(engine):
    (started,) = engine.run_once([start(1)], now=1).values()
    request = {"run_id": started.run_id, "name": "s", "payload_json": f'"{"x" * 400_000}"'}
    signals = [Signal("app", wire.SignalRunRequest(**request)) for _ in range(12)]
    signals.append(Signal("app", wire.SignalRunRequest(run_id=started.run_id, name="s")))

    answered = list(engine.run_once(signals, now=2))
    assert len(answered) < len(signals)
    while len(answered) < len(signals):
        answered += engine.run_once([], now=3)
    assert answered == signals


def run_until_answered(engine, command, now):
    answers = engine.run_once([command], now)
    while command not in answers:
        answers = engine.run_once([], now)
    return answers[command]


def lease(engine, now):
    request = LeaseRequest(worker_id="w", handlers=[{"name": "h"}], max_tasks=100)
    return run_until_answered(engine, Lease(TaskRequest("app", request)), now).tasks


def test_results_that_each_turn_out_large_do_not_keep_a_small_start_from_being_committed(engine):
    engine.bounds = Bounds(transaction=100_000, part=20_000)
    leaves = [{"name": f"s{number}", "handler": "leaf", "depends_on": ["root"]} for number in range(30)]
    pipeline = {"name": "p", "stages": [{"name": "root", "handler": "h"}, *leaves]}
    for _ in range(10):
        run_until_answered(engine, Start("app", wire.StartRunRequest(pipeline=pipeline)), now=1)
    results = [{"lease_token": task.lease_token, "success": {}} for task in lease(engine, now=1)]
    report = sent_by("heavy", Report("app", ReportResultsRequest(results=results)))

    small = sent_by("small", start(1))
    assert small in engine.run_once([report, small], now=2) | engine.run_once([], now=2)


def test_an_operation_whose_caller_leaves_before_it_begins_costs_no_lease_and_keeps_no_request(engine):
    engine.bounds = Bounds(part=20_000)
    run_id = run_until_answered(engine, start(30), now=1).run_id
    (task,) = lease(engine, now=1)

    earlier, pause = start(30), Pause("app", wire.PauseRunRequest(run_id=run_id))
    engine.run_once([earlier, pause], now=2)
    pause.is_abandoned = True
    assert isinstance(engine.run_once([Withdraw(pause)], now=2)[pause], Overloaded)
    request, pause = weakref.ref(pause), None
    gc.collect()
    assert request() is None

    # The engine works through the backlog at a time when the lease would have expired, and must still keep the
    # lease.
    while engine.wake_at <= 100:
        engine.run_once([], now=100)
    renewal = Heartbeat("app", HeartbeatRequest(leases=[{"lease_token": task.lease_token}]))
    assert run_until_answered(engine, renewal, now=101).leases[0].held


def test_a_tick_replaces_more_open_runs_than_one_transaction_can_take(engine):
    engine.bounds = Bounds(transaction=20_000, part=30_000)
    pipeline = start(12).request.pipeline
    timing = {"every_seconds": 60, "overlap": "OVERLAP_REPLACE"}
    run_until_answered(
        engine, Put("app", PutScheduleRequest(name="s", pipeline=pipeline, timing=timing)), now=1
    )
    triggers = [Trigger("app", TriggerScheduleRequest(name="s")) for _ in range(4)]
    run_ids = [run_until_answered(engine, trigger, now=2).run_id for trigger in triggers]

    while engine.wake_at <= 61:
        engine.run_once([], now=61)
    statuses = [run_until_answered(engine, AwaitRun("app", run_id), now=61).status for run_id in run_ids]
    assert statuses == ["CANCELLED"] * 4
    assert len(lease(engine, now=61)) == 1

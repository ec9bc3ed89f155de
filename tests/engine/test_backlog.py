"""Callers take turns in the commit loop, whatever one of them has sent."""

from random import Random

import pytest

from perdure.v1 import run_service_pb2 as wire
from perdure_server.engine.control_commands import Signal
from perdure_server.engine.engine import Engine
from perdure_server.engine.run_commands import Start
from perdure_server.store.database import Database


@pytest.fixture
def engine(db):
    database = Database(db)
    yield Engine(database, 30, Random(0))
    database.close()


def sent_by(flow, command):
    command.flow = flow
    return command


def start(stages):
    pipeline = {"name": "p", "stages": [{"name": f"s{number}", "handler": "h"} for number in range(stages)]}
    return Start("app", wire.StartRunRequest(pipeline=pipeline))


def test_a_small_start_does_not_wait_behind_another_callers_many(engine):
    heavy = [sent_by("heavy", start(800)) for _ in range(10)]
    answered = list(engine.step(heavy, now=1))
    assert 0 < len(answered) < 5

    small = sent_by("small", start(1))
    answers = engine.step([small], now=2)
    assert small in answers

    answered += [each for each in answers if each is not small]
    while len(answered) < len(heavy):
        answered += engine.step([], now=3)
    assert answered == heavy


def test_one_callers_signals_keep_their_order_across_steps(engine):
    (started,) = engine.step([start(1)], now=1).values()
    request = {"run_id": started.run_id, "name": "s", "payload_json": f'"{"x" * 400_000}"'}
    signals = [Signal("app", wire.SignalRunRequest(**request)) for _ in range(12)]
    signals.append(Signal("app", wire.SignalRunRequest(run_id=started.run_id, name="s")))

    answered = list(engine.step(signals, now=2))
    assert len(answered) < len(signals)
    while len(answered) < len(signals):
        answered += engine.step([], now=3)
    assert answered == signals

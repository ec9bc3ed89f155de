"""Generates random pipelines, workflows, policies and handler results.

Every output, context key and added stage of a result is marked with its stage and attempt, so that the checks can
tell which attempt it came from.
"""

import json

from perdure.v1 import schedule_service_pb2 as schedule_wire
from perdure.v1 import worker_service_pb2 as wire
from perdure.v1.pipeline_pb2 import Approval, Pipeline, Stage
from perdure.v1.policy_service_pb2 import Policy
from tests.simulation.coordination import programs as coordination
from tests.support import programs

APP = "app"
SIGNAL = "s"
# The steps of the workflows call the handler "h".
HANDLERS = ["h", "flaky"]
WORKFLOWS = {"interpret": programs.interpret, **coordination.HANDLERS}
# How many chunks a handler emits, in a seed with streams.
CHUNKS = 6
# In a seed with routes, these are the queues and the versions of "interpret" that each worker has, by its number.
QUEUES, VERSIONS = [["a"], ["b"], ["*"]], [[1], [2], [1, 2]]
POLICY_NAMES = ["overall", "tenants", "handler", "rate", "breaker"]

_FAILURE_CHANCES = {"h": 0.1, "flaky": 0.55}


def mark(stage_name, attempt):
    return f"{stage_name}@{attempt}"


def pipeline(name, random, features):
    """Return a random pipeline, and how many signals its run needs in order to end."""
    made = Pipeline(name=name, labels={"tenant": random.choice("xy")}, priority=random.choice([0, 0, 1]))
    loses_data = "restores" in features or "failovers" in features
    if random.random() < (0.45 if loses_data or {"local_steps", "routes"} & {*features} else 0.3):
        program = _shortened(programs.random_program(random, random.choice([1, 1, 1, 2])))
        if "local_steps" in features:
            before, after = (["chain", label, random.randint(1, 4)] for label in ("before", "after"))
            program = ["sequence", "whole", before, program, after]
        if "streams" in features:
            program = ["emitting", "all", program]
        made.stages.add(name="w", handler="interpret", input_json=json.dumps(program))
        return made, made.stages[0].input_json.count('"signal"')

    fans_out = random.random() < 0.5
    for number in range(random.randint(1, 4)):
        made.stages.append(_stage(f"s{number}", random, features))
        if "routes" in features and made.stages[-1].handler:
            made.stages[-1].queue = random.choice(["", "a", "b"])
        if fans_out and number < 3:
            made.stages[-1].depends_on.SetInParent()
    if "padding" in features and random.random() < 0.3:
        _pad(made)
    made.delay_seconds = random.choice([0, 0, 0, 1])
    return made, sum(stage.HasField("wait_for_signal") for stage in made.stages)


def _pad(pipeline):
    """Add 30 short sleeps, to make the run large.

    A server updates its stale copy of a large run from the changed rows, but reads a small run again, and both
    ways need testing.
    """
    pipeline.result = pipeline.stages[-1].name
    for number in range(30):
        pipeline.stages.add(name=f"pad{number}", sleep_seconds=0.1).depends_on.SetInParent()


def scheduled_pipeline(random):
    """Return a pipeline for a schedule. Some take longer than the schedule's interval, so that runs overlap."""
    made = Pipeline(name="scheduled", labels={"tenant": "x"})
    made.stages.add(name="work", handler="h")
    if random.random() < 0.5:
        made.stages.add(name="rest", sleep_seconds=random.uniform(0.5, 2.5))
    return made


def timing(random):
    return schedule_wire.Timing(
        every_seconds=random.choice([1, 1.5, 2, 3]),
        overlap=random.choice(schedule_wire.Overlap.values()[1:]),
        catch_up=random.choice(schedule_wire.CatchUp.values()[1:]),
    )


def _shortened(node):
    kind, label, *parts = node
    return [kind, label, *(_shortened(part) if isinstance(part, list) else part / 5 for part in parts)]


def _stage(name, random, features):
    if "approvals" in features and random.random() < 0.35:
        if random.random() < 0.4:
            return Stage(name=name, handler="h", input_json='"ask"')
        return Stage(name=name, approval=_approval(random), continue_on_failure=random.random() < 0.2)
    if "polls" in features and random.random() < 0.3:
        poll = {
            "interval_seconds": 1,
            "timeout_seconds": random.choice([2.5, 6]),
            "min_attempts": random.choice([1, 1, 2]),
        }
        retry = {"max_retries": 1, "interval_seconds": 0.3}
        return Stage(name=name, handler="h", input_json='"poll"', poll=poll, retry=retry)

    choice = random.random()
    if choice < 0.1:
        return Stage(name=name, sleep_seconds=random.uniform(0.1, 4))
    if choice < 0.22:
        return Stage(
            name=name, wait_for_signal={"signal": SIGNAL, "timeout_seconds": random.choice([None, 2])}
        )

    return Stage(
        name=name,
        handler=random.choice(HANDLERS),
        input_json=json.dumps(random.choice(["plain"] * 5 + ["append", "append", "spawn"])),
        retry={"max_retries": random.randint(1, 3), "interval_seconds": 0.3} if choice < 0.85 else None,
        timeout_seconds=random.choice([None, None, None, 1.5]),
        run_if_failed=random.random() < 0.1,
        continue_on_failure=random.random() < 0.2,
    )


def _approval(random):
    return Approval(message="May it go on?", timeout_seconds=random.choice([None, 0.7, 2]))


def policy(name, random):
    few = random.randint(1, 2)
    match name:
        case "overall":
            return Policy(name=name, concurrency=few + 1)
        case "tenants":
            return Policy(name=name, concurrency=few, per_label="tenant")
        case "handler":
            return Policy(name=name, concurrency=few, handler=random.choice([*HANDLERS, "interpret"]))
        case "rate":
            rate = {"count": few + 1, "per_seconds": random.choice([0.5, 1])}
            return Policy(name=name, rate=rate, per_label=random.choice(["", "tenant"]))
        case _:
            return Policy(name=name, handler="flaky", breaker={"failures": few, "cooldown_seconds": 1.5})


def duration(random, *, emits):
    return random.uniform(1, 4) if random.random() < (0.5 if emits else 0.15) else random.uniform(0.005, 0.4)


def spawned(task):
    return [Stage(name=f"{mark(task.stage, task.attempt)}/spawned", handler="h")]


def result(task, random):
    its_mark = mark(task.stage, task.attempt)
    if random.random() < _FAILURE_CHANCES[task.handler]:
        return wire.Result(failure={"code": "UPSTREAM_ERROR", "retryable": random.random() < 0.9})

    made = wire.Result(success={"output_json": json.dumps(its_mark)}, patch={"values_json": {its_mark: "1"}})
    # A change to the context ends a turn's local steps, so most steps of a chain make none.
    if task.input_json.startswith(('"before', '"after')) and random.random() < 0.8:
        made.ClearField("patch")
    if task.input_json == '"ask"':
        made.success.await_approval.CopyFrom(_approval(random))
    if task.input_json == '"poll"' and random.random() < 0.5:
        made.success.output_json = "null"

    appends = task.input_json == '"append"' or (
        task.input_json in ('"ask"', '"poll"') and random.random() < 0.4
    )
    for number in range(random.randint(1, 2) if appends else 0):
        appended = made.success.append.add(name=f"{its_mark}/{number}", handler="h")
        if random.random() < 0.5:
            appended.depends_on.SetInParent()
    return made

"""Simulated callers of entities, keys and runs. Many of their requests repeat the id of an earlier one."""

import json
from functools import partial
from itertools import count

from perdure.v1 import policy_service_pb2 as policy_wire
from perdure.v1 import run_service_pb2 as wire
from perdure.v1.entity_service_pb2 import CallEntityRequest
from perdure.v1.pipeline_pb2 import IF_OPEN_QUEUE, IF_OPEN_REPLACE, IF_OPEN_USE, IfOpen, Pipeline
from perdure_server.engine.commands import policy_commands
from perdure_server.engine.commands.call_commands import Call, CallEntity, CallOutcome, SendToEntity
from perdure_server.engine.commands.control_commands import Cancel
from perdure_server.engine.commands.maintenance_commands import Purge
from perdure_server.engine.commands.run_commands import Start
from tests.simulation import features
from tests.simulation.faults.injector import FAULT_PERIOD_SECONDS
from tests.simulation.workload import APP

RETENTION_SECONDS = 1.5
_LAST_START_SECONDS = 5


class Callers:
    def __init__(self, world):
        self._world = world
        self._random = world.random
        self._clients = world.clients
        self._numbers = count()

    def start(self):
        world, random = self._world, self._random
        if not features.coordinates(world.features):
            return

        plans = {
            "entities": self._plan_transfers,
            "bursts": self._plan_burst,
            "keys": self._plan_jobs,
            "start_signals": self._plan_messages,
            "debounce": self._plan_windows,
            "open_runs": self._plan_limits,
            "calls": self._plan_calls,
        }
        for feature, plan in plans.items():
            if feature in world.features:
                plan()
        for _ in range(random.choice([0, 1, 3])):
            self._clients.later(self._some_time(), self._cancel_any)
        if features.has_retention(world.features):
            for _ in range(3):
                self._clients.call(
                    random.uniform(2, FAULT_PERIOD_SECONDS), "Purge", partial(Purge, RETENTION_SECONDS)
                )

    def _some_time(self):
        return self._random.uniform(0.3, _LAST_START_SECONDS)

    def _mark(self, prefix):
        return f"{prefix}{next(self._numbers)}"

    def _times(self, first):
        """Return when a request is sent: at `first`, and perhaps again by other callers, at once or later."""
        repeats = self._random.choice([0, 0, 1, 2])
        return [first, *(first + self._random.choice([0, 0.02, 0.5, 2]) for _ in range(repeats))]

    def _start(self, time, pipeline, on_answer=None):
        times = self._times(time)
        key = self._mark("start") if len(times) > 1 else ""
        for each in times:
            request = wire.StartRunRequest(pipeline=pipeline, idempotency_key=key)
            self._clients.mutate(each, Start, request, on_answer or self._wait_for)
            on_answer = None

    def _wait_for(self, answer):
        if not isinstance(answer, Exception) and self._random.random() < 0.3:
            self._clients.wait_for(answer.run_id)

    def _cancel_any(self):
        if runs := self._world.stored.open_runs():
            run, force = self._random.choice(runs), self._random.random() < 0.2
            self._clients.mutate(0, Cancel, wire.CancelRunRequest(run_id=run.id, force=force))

    def _plan_transfers(self):
        random = self._random
        accounts = "abc"[: random.choice([2, 3])]
        for _ in range(random.randint(2, 3)):
            time, circle = self._some_time(), random.sample(accounts, random.randint(2, len(accounts)))
            # In a whole circle, each account pays the next at about the same time.
            payers = len(circle) if random.random() < 0.5 else 1
            for index in range(payers):
                order = {
                    "id": self._mark("transfer"),
                    "from": circle[index],
                    "to": circle[(index + 1) % len(circle)],
                    "amount": random.choice([1, 10, 70]),
                    "pause": random.choice([0, 0.3]),
                    "is_slow": random.random() < 0.3,
                }
                if random.random() < (0.85 if payers > 1 else 0.3):
                    self._call(time, "pay", order)
                else:
                    self._start(time, _of_one_stage(order["id"], "transfer", order), self._cancel_some)

    def _cancel_some(self, answer):
        self._wait_for(answer)
        if not isinstance(answer, Exception) and self._random.random() < 0.4:
            request = wire.CancelRunRequest(run_id=answer.run_id)
            self._clients.mutate(self._random.uniform(0, 0.6), Cancel, request)

    def _plan_burst(self):
        """Call one account many times at once. A call either adds nothing, or fails."""
        time, random = self._some_time(), self._random
        for _ in range(10):
            amount, is_slow = random.choice([0, 0, 0, -1_000]), random.random() < 0.1
            self._call(
                time, "add", {"id": self._mark("move"), "from": "a", "amount": amount, "is_slow": is_slow}
            )

    def _call(self, time, method, order):
        call = {
            "entity": {"name": "Account", "key": order["from"]},
            "method": method,
            "id": order["id"],
            "delay_seconds": self._random.choice([0, 0, 0, 0.5]),
        }
        for each in self._times(time):
            request = CallEntityRequest(call=call, input_json=json.dumps(order))
            if self._random.random() < 0.5:
                self._clients.mutate(each, SendToEntity, request, self._wait_for)
            else:
                request.request_id = self._mark("awaited request")
                make, wait = partial(EntityCall, APP, request), self._random.choice([1, 60])
                self._clients.call(each, f"CallEntity {order['id']}", make, wait=wait)

    def _plan_jobs(self):
        random = self._random
        keys = random.choice(["a", "ab"])
        for _ in range(random.randint(4, 7)):
            pipeline = self._job()
            pipeline.key, pipeline.if_open = (
                random.choice(keys),
                random.choice([*IfOpen.values(), IF_OPEN_QUEUE]),
            )
            self._start(random.uniform(0.3, 3), pipeline)

    def _job(self):
        random = self._random
        if random.random() < 0.3:
            made = _of_one_stage("job", "interpret", ["compensate", 0, ["sleep", 1, 0.5]])
        else:
            made = _of_one_stage("job", "h", "plain")
            made.stages.add(name="rest", sleep_seconds=random.uniform(0.1, 1))
        made.labels["tenant"], made.delay_seconds = random.choice("xy"), random.choice([0, 0, 0, 0.7])
        return made

    def _plan_messages(self):
        random = self._random
        most, time = random.choice([0, 1, 1, 2, 2, 3]), random.uniform(0.3, 2)
        for _ in range(random.randint(4, 7)):
            pipeline = _of_one_stage("reader", "reader", most, key="r", labels={"tenant": "x"})
            pipeline.if_open = random.choice([0, 0, 0, 0, 0, IF_OPEN_USE, IF_OPEN_QUEUE, IF_OPEN_REPLACE])
            pipeline.signal.name, pipeline.signal.payload_json = "message", json.dumps(self._mark("message"))
            self._start(time := time + random.choice([0, 0.1, 0.3, 0.8]), pipeline)

    def _plan_windows(self):
        random = self._random
        rules = {
            "quiet_seconds": random.choice([0.2, 0.6]),
            "longest_seconds": random.choice([None, 1]),
            "count": random.choice([None, 2, 4]),
            "keep_all": random.random() < 0.7,
        }
        time = random.uniform(0.3, 2)
        for _ in range(random.randint(5, 9)):
            # The long inputs fill several of a window's segments.
            item = self._mark("item") + "." * random.choice([0, 0, 2500])
            pipeline = _of_one_stage("window", "h", item, key="w", debounce=rules, labels={"tenant": "y"})
            self._start(time := time + random.choice([0, 0.05, 0.2, 0.7]), pipeline)

    def _plan_limits(self):
        random = self._random
        for _ in range(random.randint(3, 5)):
            self._start(random.uniform(0.3, 3), self._unkeyed_job())
        for name in ["few runs", "fewer runs"][: random.randint(1, 2)]:
            self._change_limit(name, random.choice([0, 0, 1.5]), random.randint(0, 3), exists=False)

    def _unkeyed_job(self):
        (pipeline := self._job()).labels["tenant"] = "x" if self._random.random() < 0.8 else "y"
        pipeline.name = self._mark("free job")
        pipeline.labels["shard"] = self._random.choice("pq")
        return pipeline

    def _change_limit(self, name, delay, changes_left, *, exists):
        """Put or delete a limit. No limit matches a run that waits for other runs, which could then never begin."""
        random = self._random
        deletes = exists and random.random() < 0.4

        def go_on(_):
            if changes_left:
                self._change_limit(name, random.uniform(0, 1.5), changes_left - 1, exists=not deletes)

        if deletes:
            kind, request = policy_commands.Delete, policy_wire.DeletePolicyRequest(name=name)
        else:
            scope = (
                {"pipeline": "job"} if random.random() < 0.2 else {"labels": {"tenant": random.choice("xxy")}}
            )
            policy = {"name": name, "open_runs": random.randint(1, 3), **scope}
            policy["per_label"] = random.choice(["", "", "shard"])
            kind, request = policy_commands.Put, policy_wire.PutPolicyRequest(policy=policy)
        self._clients.change_policy(delay, kind, request, name, go_on)

    def _plan_calls(self):
        self._start(self._random.uniform(0.3, 1), _of_one_stage("counter", "counter", []), self._use_counter)

    def _use_counter(self, started):
        random = self._random
        for _ in range(random.randint(3, 5)):
            mark = self._mark(random.choice(["call"] * 5 + ["ignored call"]))
            request = wire.CallRunRequest(
                run_id=started.run_id,
                name=random.choice(["count"] * 4 + ["refuse"]),
                payload_json=json.dumps([mark] if random.random() < 0.1 else mark),
                id=mark,
            )
            for time in self._times(random.uniform(0, 3)):
                self._call_run(time, request)

        for _ in range(random.randint(1, 2)):
            kinds = random.choices(["signal", "call", "call", "errand", "cancel"], k=random.randint(1, 3))
            kinds += ["result"] * (random.random() < 0.4)
            plan = {"run": started.run_id, "requests": [[kind, self._mark("request")] for kind in kinds]}
            self._start(random.uniform(0, 2), _of_one_stage(self._mark("envoy"), "envoy", plan))

    def _call_run(self, delay, request):
        def on_answer(outcome):
            if isinstance(outcome, CallOutcome) and outcome.state == "OPEN":
                self._call_run(0, request)

        make, wait = partial(RunCall, APP, request), self._random.choice([1, 60, 60])
        self._clients.call(delay, f"Call {request.id}", make, on_answer, wait=wait)


class RunCall(Call):
    """A `Call` that shows its request to the checks."""

    def __init__(self, app, request):
        super().__init__(app, request)
        self.request = request


class EntityCall(CallEntity):
    """A `CallEntity` that shows the checks the part which stores the call."""

    def __init__(self, app, request):
        self.send = SendToEntity(app, request)
        super().__init__(self.send)


def _of_one_stage(name, handler, input, **options):
    stage = {"name": "w", "handler": handler, "input_json": json.dumps(input)}
    return Pipeline(name=name, stages=[stage], **options)

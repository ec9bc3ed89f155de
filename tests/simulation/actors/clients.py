"""Simulated clients, which start, signal, pause, cancel and await runs, and change policies."""

from functools import partial
from itertools import count

from perdure._shared.errors import NotFound, PerdureError
from perdure.v1 import policy_service_pb2 as policy_wire
from perdure.v1 import run_service_pb2 as wire
from perdure_server.engine.commands import policy_changes, policy_commands
from perdure_server.engine.commands.control_commands import Cancel, Pause, Resume, Signal
from perdure_server.engine.commands.run_commands import AwaitRun, Start
from perdure_server.store.database import STALE_SECONDS
from tests.simulation import workload
from tests.simulation.actors.stream_reader import StreamReader
from tests.simulation.faults.network import Call
from tests.simulation.workload import APP


class Clients:
    def __init__(self, world):
        # The calls that are yet to be made or answered, by number.
        self.unanswered = {}
        self._world = world
        self._random = world.random
        self._numbers = count()

    def start(self):
        random = self._random
        for name in workload.POLICY_NAMES:
            # Most policies rule out local steps, so the seeds with that feature have fewer.
            if "local_steps" in self._world.features and random.random() < 0.75:
                continue
            if random.random() < 0.3:
                self._put_policy(0, name, partial(self._perhaps_change_policy, name))
            elif random.random() < 0.1:
                self._put_policy(random.uniform(1, 5), name)

        for number in range(random.randint(2, 4)):
            pipeline, signal_count = workload.pipeline(f"run{number}", random, self._world.features)
            request = wire.StartRunRequest(
                pipeline=pipeline, idempotency_key=random.choice(["", pipeline.name])
            )
            self.mutate(random.uniform(0.3, 3), Start, request, partial(self._on_start, signal_count))

    def call(self, delay, what, make, on_answer=None, **options):
        def answered(answer):
            del self.unanswered[number]
            if on_answer is not None:
                on_answer(answer)

        number = next(self._numbers)
        self.unanswered[number] = what
        self._world.timeline.after(delay, Call(self._world, make, answered, **options).send)

    def later(self, delay, action):
        """Call the action after the delay. The seed does not end before that."""

        def act():
            del self.unanswered[number]
            action()

        number = next(self._numbers)
        self.unanswered[number] = action.__name__
        self._world.timeline.after(delay, act)

    def mutate(self, delay, kind, request, on_answer=None, **options):
        request.request_id = f"request{next(self._numbers)}"
        self.call(delay, kind.__name__, partial(kind, APP, request), on_answer, **options)

    def _on_start(self, signal_count, answer):
        random, run_id = self._random, answer.run_id
        self.wait_for(run_id)
        if random.random() < 0.1:
            self.wait_for(run_id, 0)
        if "streams" in self._world.features:
            for delay in (0, random.uniform(0, 3)):
                self._world.timeline.after(delay, StreamReader(self._world, run_id).read)

        for number in range(signal_count):
            request = wire.SignalRunRequest(
                run_id=run_id,
                name=workload.SIGNAL,
                payload_json=str(number),
                id=random.choice(["", str(number)]),
            )
            self.mutate(random.uniform(0, 4), Signal, request)

        if random.random() < 0.15:
            request = wire.CancelRunRequest(run_id=run_id, force=random.random() < 0.2)
            self.mutate(random.uniform(0, 3), Cancel, request)
        if random.random() < 0.15:
            request = wire.PauseRunRequest(run_id=run_id)
            self.mutate(random.uniform(0, 2), Pause, request, partial(self._resume, run_id))

    def _resume(self, run_id, _):
        self.mutate(self._random.uniform(0, 2), Resume, wire.ResumeRunRequest(run_id=run_id))

    def wait_for(self, run_id, version=None):
        """Wait until the run has ended. With a `version`, watch every change of the run on the way."""

        def on_answer(standing):
            if isinstance(standing, NotFound):
                return
            if isinstance(standing, PerdureError):
                self.wait_for(run_id, version)
            elif not standing.status.is_terminal:
                self.wait_for(run_id, None if version is None else standing.version)

        make = partial(AwaitRun, APP, run_id, with_output=version is None, after_version=version)
        self.call(0, f"AwaitRun {run_id}", make, on_answer, wait=self._random.choice([2, 60, 60]))

    def _perhaps_change_policy(self, name):
        choice, delay = self._random.random(), self._random.uniform(0.5, 4)
        if choice < 0.2:
            self._put_policy(delay, name)
        elif choice < 0.3:
            request = policy_wire.DeletePolicyRequest(name=name)
            self.change_policy(delay, policy_commands.Delete, request, name, None)

    def _put_policy(self, delay, name, afterwards=lambda: None):
        def on_answer(_):
            self._world.checks.limits.enforce(policy)
            afterwards()

        policy = workload.policy(name, self._random)
        self.change_policy(
            delay, policy_commands.Put, policy_wire.PutPolicyRequest(policy=policy), name, on_answer
        )

    def change_policy(self, delay, kind, request, name, on_answer):
        world = self._world

        def fit(server, reply, answer):
            if isinstance(answer, Exception):
                reply(answer)
            else:
                script = policy_changes.script(APP, name, server.clock)
                pause = STALE_SECONDS if world.database.shared else 0
                world.timeline.after(pause, server.run_script, script, lambda error: reply(error or answer))

        # Until the call returns, either the old policy or the new may apply, so the checks enforce neither.
        world.timeline.after(delay, world.checks.limits.lift, name)
        self.mutate(delay, kind, request, on_answer, then=fit)

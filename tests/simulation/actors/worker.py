"""A simulated worker. It speaks the real protocol, and runs workflow turns with the real SDK."""

import json
from functools import cache, partial
from math import inf

from perdure._shared.errors import PerdureError
from perdure._worker.attempt import Attempt, released
from perdure._worker.workflows.local_turn import LocalHandler, LocalTurn
from perdure._worker.workflows.turns import Turns
from perdure.v1 import worker_service_pb2 as wire
from perdure_server.engine.commands.worker_commands import Heartbeat, Lease, ReadTask, Report, Spawn
from perdure_server.engine.dispatch.task_requests import HandlerSet, TaskRequest
from tests.simulation import features, workload
from tests.simulation.actors.emitter import Emitter
from tests.simulation.faults.network import Call
from tests.simulation.timeline import require
from tests.simulation.workload import APP

_LOCAL_HANDLERS = {"h": LocalHandler(wire.HandlerOffer(name="h"))}


@cache
def _offers(with_local_steps, with_coordination, versions):
    workflows = [
        workload.WORKFLOWS[name]._offer
        for name in (workload.WORKFLOWS if with_coordination else ["interpret"])
    ]
    offers = wire.LeaseRequest(
        handlers=[*workflows, *({"name": name} for name in workload.HANDLERS)]
    ).handlers
    for offer in offers[: len(workflows)]:
        offer.local_steps = with_local_steps
    if versions:
        for version in versions:
            offers.append(offers[0])
            offers[-1].version = version
        del offers[0]
    return offers


class Worker:
    def __init__(self, world, name):
        self.name = name
        self.stalled_until = 0.0
        # The attempts by lease token. An attempt stays here until the server has answered its result.
        self.attempts = {}

        self._world = world
        self._random = world.random
        self._capacity = world.random.randint(1, 4)
        self._turns = Turns(world.random.choice([0, 10, 10]), early_seconds=inf)
        self._emitters = {}
        self._handler_set = None
        number, has_routes = int(name.removeprefix("worker")[0]), "routes" in world.features
        self._queues = workload.QUEUES[number] if has_routes else []
        self._versions = tuple(workload.VERSIONS[number]) if has_routes else ()
        self._is_alive = True
        self._is_requesting = self._is_renewing = False

    def start(self):
        self._request_tasks()

    def stop(self):
        self._is_alive = False
        self._turns.close()

    def _act(self, action, *arguments):
        """Perform an action of the worker.

        Every action goes through here, so a stall delays it and a crash drops it.
        """
        timeline = self._world.timeline
        if timeline.now < self.stalled_until:
            timeline.after(self.stalled_until - timeline.now + 0.001, self._act, action, *arguments)
        elif self._is_alive:
            action(*arguments)

    def _after(self, seconds, action, *arguments):
        self._world.timeline.after(seconds, self._act, action, *arguments)

    def _call(self, make, on_answer, wait=None):
        Call(
            self._world, make, partial(self._act, on_answer), wait=wait, is_wanted=lambda: self._is_alive
        ).send()

    def _asking_for(self, room):
        offers = _offers(
            "local_steps" in self._world.features, features.coordinates(self._world.features), self._versions
        )
        request = wire.LeaseRequest(
            worker_id=self.name,
            handlers=offers,
            queues=self._queues,
            max_tasks=room,
            held_tasks=len(self.attempts),
        )
        self._handler_set = self._handler_set or HandlerSet(APP, request)
        return lambda: TaskRequest(APP, request, self._handler_set)

    def _request_tasks(self):
        room = self._capacity - len(self.attempts)
        if room > 0 and not self._is_requesting:
            self._is_requesting, task_request = True, self._asking_for(room)
            self._call(lambda: Lease(task_request()), self._on_leases, wait=self._random.choice([1, 20, 20]))

    def _on_leases(self, answer):
        self._is_requesting = False
        self._begin(answer.tasks)

    def _begin(self, tasks):
        for task in tasks:
            if self._versions:
                self._check_route(task)
            attempt = self.attempts[task.lease_token] = Attempt(task, lambda _: None)
            if task.HasField("turn"):
                attempt.received_at = self._world.timeline.now
                self._after(0.01, self._take_turn, attempt)
            elif '"spawn"' in task.input_json:
                request = wire.AppendStagesRequest(
                    lease_token=task.lease_token, stages=workload.spawned(task)
                )
                self._call(partial(Spawn, APP, request), lambda _, attempt=attempt: self._work(attempt))
            else:
                self._work(attempt)

        if self.attempts and not self._is_renewing:
            self._is_renewing = True
            self._after(self._world.lease_seconds / 6, self._renew)
        self._request_tasks()

    def _check_route(self, task):
        stages = self._world.stored.stages.get(task.run_id, {}).values()
        for queue in {each.queue for each in stages if each.name == task.stage} - {""}:
            require(
                {queue, "*"} & {*self._queues}, "a worker got a stage of another queue:", self.name, queue
            )
            self._world.tally["stages leased from a queue"] += 1
        if task.handler == "interpret":
            version = task.turn.version or 1
            require(version in self._versions, "a worker got a version that it lacks:", self.name, version)
            if task.turn.replay_until:
                first = self._world.checks.versions.setdefault(
                    (task.run_id, task.stage, task.turn.execution), version
                )
                require(first == version, "a workflow changed its version:", task.run_id, task.stage)
                self._world.tally[f"later turns on version {version}"] += 1

    def _work(self, attempt):
        result = workload.result(attempt.task, self._random)
        # A stage that polls keeps the chunks of every poll, so its numbers would repeat.
        if emits := "streams" in self._world.features and attempt.task.input_json != '"poll"':
            self._emitters[attempt] = Emitter(attempt.task)
        self._after(workload.duration(self._random, emits=emits), self._finish, attempt, result)

    def _finish(self, attempt, result):
        if emitter := self._emitters.pop(attempt, None):
            emitter.fill(result.notes, workload.CHUNKS if result.HasField("success") else 1)
        self._report(attempt, result)

    def _take_turn(self, attempt):
        def read(request):
            request.lease_token = attempt.task.lease_token
            answer = self._random.choice(self._world.servers).ask_at_once(ReadTask(APP, request))
            if isinstance(answer, PerdureError):
                raise answer
            return answer

        try:
            result = self._turns.take(workload.WORKFLOWS[attempt.task.handler], attempt, read)
        except PerdureError:
            result = released()
        require(not result.turn.stalled, "a workflow's history does not replay:", result.turn.stalled)
        self._world.tally["calls run early"] += len(result.early_results)

        if (turn := LocalTurn.of(attempt, result, self._turns, _LOCAL_HANDLERS)) is None:
            self._report(attempt, result)
        elif (message := turn.preliminary_report()) is not None:
            self._report(attempt, message, turn)
        else:
            self._begin_local_step(turn)

    def _begin_local_step(self, turn):
        task = turn.begin_step()
        if self._random.random() < 0.15:
            self._after(0.05, self._report, turn.attempt, turn.report(None, 0.05), turn, task)
        else:
            self._after(
                seconds := self._random.uniform(0.001, 0.05), self._end_local_step, turn, task, seconds
            )

    def _end_local_step(self, turn, task, seconds):
        result, turn_seconds = (
            workload.result(task, self._random),
            self._world.timeline.now - turn.attempt.received_at,
        )
        message = (
            turn.feed_output(result, seconds, turn_seconds)
            if turn.can_predict(result)
            else turn.report(result, seconds)
        )
        self._report(turn.attempt, message, turn)

    def _renew(self):
        self._is_renewing = bool(self.attempts)
        if not self.attempts:
            return

        attempts, request = list(self.attempts.values()), wire.HeartbeatRequest(wait_seconds=1)
        for attempt in attempts:
            notes = request.leases.add(lease_token=attempt.task.lease_token).notes
            progress = {"attempt": attempt.task.attempt}
            if emitter := self._emitters.get(attempt):
                progress["chunks"] = emitter.fill(notes, self._random.randint(0, 2))
            may_save = emitter or "streams" not in self._world.features
            if may_save and not attempt.task.HasField("turn") and self._random.random() < 0.3:
                notes.progress_json = json.dumps(progress)

        wait = self._world.lease_seconds / (10 if self._emitters else 3)
        self._call(partial(Heartbeat, APP, request), partial(self._on_renewal, attempts, request), wait)

    def _on_renewal(self, attempts, request, answer):
        states = getattr(answer, "leases", [])
        for attempt, renewal, state in zip(attempts, request.leases, states, strict=False):
            if emitter := self._emitters.get(attempt):
                emitter.confirm(renewal.notes)
            # Half of the handlers go on after their lease is gone, as a handler does that ignores its cancellation.
            if not state.held and not attempt.task.HasField("turn") and self._random.random() < 0.5:
                self._report(attempt, released())
        self._after(0 if all(state.held for state in states) else 0.5, self._renew)

    def _report(self, attempt, result, turn=None, promoted=None):
        """Report a result. `turn` is its `LocalTurn`, and `promoted` the task of a local step that is still running."""
        if attempt.stopped:
            return

        attempt.stopped, result.lease_token = True, attempt.task.lease_token
        request = wire.ReportResultsRequest(results=[result])
        is_leaving = not (result.local_step.keeps_lease or promoted)
        wants_more = is_leaving and len(self.attempts) <= self._capacity and self._random.random() < 0.6
        task_request = self._asking_for(1) if wants_more else lambda: None
        on_verdict = partial(self._on_verdict, attempt, result, turn, promoted)
        self._call(lambda: Report(APP, request, task_request()), on_verdict)

    def _on_verdict(self, attempt, result, turn, promoted, response):
        (answer,), tasks = response.answers, list(response.tasks)
        if answer.keeps_lease:
            attempt.stopped = False
            if turn.note_kept_lease(answer) and self._random.random() < 0.9:
                self._begin_local_step(turn)
            else:
                self._report(attempt, turn.ask_instead())
            return

        is_whole = not (answer.discards_turn or result.local_step.keeps_lease)
        attempt.receipt.accepted = answer.verdict == wire.VERDICT_ACCEPTED and is_whole
        del self.attempts[attempt.task.lease_token]
        if answer.step_lease_token:
            promoted.lease_token = answer.step_lease_token
            tasks.append(promoted)
            self._world.tally["local steps promoted"] += 1
        self._world.tally["predictions discarded"] += answer.discards_turn
        self._begin(tasks)

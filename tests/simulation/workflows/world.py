"""Runs one seed of the workflow simulation: a generated program, and random events that happen to its run.

Every event is chosen by `event_random`. Everything that must make no difference is chosen by
`interruption_random`: which server is asked, which worker takes a turn, and what their caches hold. So a seed can
be run with and without interruptions, and the two traces must be equal.
"""

import json
from collections import Counter
from itertools import count
from random import Random

from google.protobuf.json_format import MessageToDict

from perdure._definitions.pipeline import Pipeline, pipeline_message
from perdure._definitions.stage import Stage
from perdure._shared.errors import Conflict, HistoryMismatch, PerdureError
from perdure._shared.step_identity import idempotency_key
from perdure._worker.attempt import Attempt, released
from perdure._worker.workflows.turns import Turns
from perdure.testing import replay
from perdure.v1 import run_service_pb2 as run_wire
from perdure.v1 import worker_service_pb2 as wire
from perdure_server.core.attempts.tokens import Token
from perdure_server.core.payloads import Payload
from perdure_server.engine.commands.run_commands import Start
from perdure_server.engine.commands.worker_commands import Lease, ReadTask, Report
from perdure_server.engine.dispatch.task_requests import TaskRequest
from perdure_server.masking.masker import Masker
from perdure_server.store.queries import payload_reads, run_reads, signal_reads
from perdure_server.store.queries.live_workers import LiveWorker, LocalWorkers
from perdure_server.views.histories.history_export import get_history
from perdure_server.views.reader import ViewReader
from perdure_server.views.waiting.waiting_on import WaitExplainer
from tests.simulation.timeline import require
from tests.simulation.workflows import interpreter, programs
from tests.simulation.workflows.event_logs import EventLogs
from tests.simulation.workflows.local_steps import LocalSteps
from tests.simulation.workflows.operator import Operator, name_of
from tests.simulation.workflows.provider import Provider
from tests.simulation.workflows.servers import Servers
from tests.simulation.workload import APP
from tests.simulation.world import errors_raised

_WORKFLOWS = [interpreter.interpret._offer, interpreter.relay._offer]
_HANDLERS = [wire.HandlerOffer(name="provide")]
_WORKER_REGISTRY = LocalWorkers(
    "", [LiveWorker("worker", [each.name for each in (*_WORKFLOWS, *_HANDLERS)], 0)]
)
_MOST_EVENTS = 1500


class World:
    def __init__(self, seed, *, is_interrupted, has_local_steps=False):
        self.event_random, self.interruption_random = event_random, interruption_random = (
            Random(seed),
            Random(f"luck {seed}"),
        )
        self.program = programs.generate(event_random)
        self.trace, self.tally = [], Counter()
        self.run = None

        self.provider = Provider(self.tally)
        self.event_logs = EventLogs(self.provider, self.tally)
        self.servers = Servers(
            interruption_random,
            interruption_random.choice([1, 1, 2]) if is_interrupted else 1,
            self._on_commit,
        )
        self._is_interrupted = is_interrupted
        # A worker that caches no workflow runs no local step.
        caches = (
            interruption_random.choice([[1 if has_local_steps else 0], [9, 9, 1], [9]])
            if is_interrupted
            else [99]
        )
        self._workers = [Turns(each) for each in caches]
        self._crash_rate = event_random.choice([0, 0.05, 0.3])
        self._failure_rate = event_random.choice([0, 0.15, 0.15, 0.4])
        # The chance that the workflows take all their turns before the next event. Otherwise events pile up between
        # turns.
        self._promptness = event_random.choice([0.2, 0.5, 0.9])

        self._turns, self.attempts = [], []
        # `_started` holds the ids of all runs that workflows have started, and `_new_runs` those not checked yet.
        self._started, self._new_runs = set(), []
        # The trace shows a number for each idempotency key, since the keys differ with and without interruptions.
        self._key_names = {}
        # The idempotency key that each stored step has until it first completes.
        self.first_keys = set()
        self._workflows = wire.LeaseRequest(handlers=_WORKFLOWS).handlers
        for offer in self._workflows:
            offer.local_steps = has_local_steps
        self._local_steps = LocalSteps(self)
        self.operator = Operator(self)

    def play(self):
        interpreter.deployed = {node.label: node for node in self.program.walk()}
        with self.servers.database.opened(), errors_raised():
            try:
                self._start()
                self._play_until_the_end()
                while self.operator.reopens():
                    self._play_until_the_end()
            finally:
                for worker in self._workers:
                    worker.close()

    def note(self, *what):
        self.trace.append(f"{self.servers.elapsed:6g}  {' '.join(map(str, what))}")

    def ask(self, command, on_answer=lambda answer: None):
        if self.run is not None and self.event_random.random() < self._crash_rate:
            self._fire_timers()
            self.tally["server crashes"] += self._is_interrupted
            self.servers.interrupt(crash=self._is_interrupted)
        answer = self.servers.ask(command)
        on_answer(answer)
        self._review()
        return answer

    def stages(self, *statuses):
        return [stage for stage in self.run.stages.values() if stage.status in statuses]

    def input_of(self, stage):
        connection = self.servers.database.connection
        (text,) = payload_reads.payloads(
            connection, [(self.run.id, stage.position, Payload.INPUT.value)]
        ).values()
        connection.rollback()
        return json.loads(text)

    def waiting_on(self):
        """Return the `waiting_on` text of each open stage, by the stage's name."""
        connection = self.servers.database.connection
        unended = [stage for stage in self.run.stages.values() if not stage.status.is_terminal]
        waits = WaitExplainer(
            ViewReader(connection, APP, self.servers.now, _WORKER_REGISTRY), self.run, unended, Masker([])
        )
        sentences = {stage.name: waits.of(stage) for stage in unended}
        connection.rollback()
        return sentences

    def _start(self):
        root = self.program
        options = {"retry": interpreter.retry_of(root), "timeout": root.options["timeout"]}
        pipeline = Pipeline("generated").add(Stage("top", "interpret", ["", root.label, 0], **options))
        self.ask(Start(APP, run_wire.StartRunRequest(pipeline=pipeline_message(pipeline, None))))

    def _on_commit(self, txn):
        for run in txn.runs.values():
            if run.name == "generated":
                # An ended run is loaded without its stages.
                self.run = run if run.stages else self.run
                self.operator.note_status(run.status)
                for stage in txn.ctx.changes.new_stages:
                    if stage.step is not None:
                        key = _key_before(run, stage, txn.ctx.changes)
                        self.provider.note_step(key, stage.step.input_digest)
                        self.first_keys.add(key)
                for _, stage, attempt in txn.ctx.changes.ended:
                    if stage.handler == "provide" and attempt.outcome == "SUCCEEDED":
                        self.provider.note_finished(_key_before(run, stage, txn.ctx.changes))
            elif run.id not in self._started:
                self._started.add(run.id)
                self._new_runs.append(run)

    def _review(self):
        self.event_logs.review(self.run)
        while self._new_runs:
            run = self._new_runs.pop()
            self.note("a run is started by", run.labels["intent"])
            self.provider.note_attempt(run.labels["intent"], run.id)
            self.provider.note_finished(run.id)
            self.tally["runs started by workflows"] += 1

    # Events.

    def _play_until_the_end(self):
        event_random = self.event_random
        for number in count():
            if event_random.random() < self._promptness:
                self._catch_up()
            if self.run.status.is_terminal:
                break
            require(number < _MOST_EVENTS, "the run never ends")
            if not self.operator.acts():
                self._do_something()

        while self._local_steps.running:
            self._local_steps.end_one()
        while self.attempts:
            self._end_attempt()
        self._check_end()

    def _do_something(self):
        due_at = min((each.due_at for each in self._timed_stages()), default=None)
        choices = [
            (3, self._turns, self._take_turn),
            (3, self._has_ready(_WORKFLOWS), self._lease_turns),
            (8, self._has_ready(_HANDLERS), self._lease_attempts),
            (4, self.attempts, self._end_attempt),
            (4, self._local_steps.running, self._local_steps.end_one),
            (0.7, due_at, lambda: self._move_to(due_at)),
        ]
        possible = [(weight, action) for weight, is_possible, action in choices if is_possible]
        if possible:
            weights, actions = zip(*possible, strict=True)
            self.event_random.choices(actions, weights)[0]()
        else:
            self.operator.unblock()

    def _timed_stages(self):
        # The timer of a leased stage is the end of its lease.
        return (each for each in self.run.stages.values() if each.due_at is not None and each.lease is None)

    def _move_to(self, time):
        self.servers.now = max(self.servers.now, time)
        self.note("timers fire")
        self._fire_timers()

    def _fire_timers(self):
        """Fire every timer that is due.

        Any commit fires due timers, so a timer that was left could be fired by a commit that only the interrupted
        run makes, and the two traces would differ.
        """
        for _ in range(_MOST_EVENTS):
            if not any(stage.due_at <= self.servers.now for stage in self._timed_stages()):
                return
            self.servers.fire_timers()
            self._review()
        require(False, "a timer that is due does not fire")

    def _catch_up(self):
        for _ in range(_MOST_EVENTS):
            if self._turns:
                self._take_turn()
            elif self._has_ready(_WORKFLOWS):
                self._lease_turns()
            else:
                return
        require(False, "the workflows take turns without end")

    def _has_ready(self, offers):
        names = [offer.name for offer in offers]
        return not self.run.paused and any(stage.handler in names for stage in self.stages("READY"))

    def _lease(self, offers):
        request = wire.LeaseRequest(worker_id="worker", handlers=offers, max_tasks=100)
        return sorted(self.ask(Lease(TaskRequest(APP, request))).tasks, key=_position)

    def _lease_turns(self):
        for task in self._lease(self._workflows):
            self.note("a turn is leased of", _name(task))
            self._turns.append((task, self.event_logs.begin(self.run, task)))

    def _lease_attempts(self):
        for task in self._lease(_HANDLERS):
            self.note_attempt(task)
            self.attempts.append(task)

    def note_attempt(self, task):
        intent = json.loads(task.input_json)
        self.note(_name(task), "begins:", intent, "under key", self._key_name(task.idempotency_key))
        self.provider.note_attempt(intent, task.idempotency_key)

    def _key_name(self, key):
        return self._key_names.setdefault(key, len(self._key_names) + 1)

    def _end_attempt(self):
        task = self.attempts.pop(self.event_random.randrange(len(self.attempts)))
        self._report(task, self.outcome_of(task))

    def outcome_of(self, task):
        """Choose how a step's attempt ends, apply its effect if it has one, and return its result."""
        event_random = self.event_random
        intent, roll = json.loads(task.input_json), event_random.random()
        if roll < 0.05:
            outcome, result = "is handed back", released()
        elif roll < 0.05 + self._failure_rate:
            outcome, result = "fails", wire.Result(failure={"message": "it failed"})
        else:
            output = json.dumps([intent, len(self.event_logs.signals)])
            outcome, result = "succeeds", wire.Result(success={"output_json": output})

        has_effect = outcome == "succeeds" or event_random.random() < 0.5
        self.note(_name(task), outcome, "after its effect:" if has_effect else "with no effect:", intent)
        if has_effect:
            self.provider.apply(intent, task.idempotency_key)
            self.tally["steps that failed after their effect"] += outcome == "fails"
        return result

    def _take_turn(self):
        self._fire_timers()
        task, event_log = self._turns.pop(self.event_random.randrange(len(self._turns)))
        is_lost, attempt = self.event_random.random() < 0.07, Attempt(task, lambda _: None)
        worker = (
            self.interruption_random.choice(self._workers) if self._is_interrupted or not is_lost else None
        )
        result = worker and self._run_code(worker, attempt)
        if is_lost:
            self.tally["turns lost"] += 1
            self._report(task, released())
        elif not self._local_steps.take_over(worker, attempt, result, event_log):
            self.report_turn(attempt, result, event_log)

    def report_turn(self, attempt, result, event_log):
        require(not result.turn.stalled, "a workflow stalls:", result.turn.stalled)
        events = [json.loads(line.message) for line in result.notes.logs if line.message.startswith("[")]

        def on_accepted():
            attempt.receipt.accepted = not result.local_step.keeps_lease
            event_log.events += events
            self.note("turn of", _name(attempt.task), *events, *_summary(result.turn))
            # There is no next continuation if another task's error won over `continue_as_new`, or if the code had
            # swallowed its cancellation. Nothing then releases the resources that the code has handed on.
            if result.turn.HasField("failure") or event_log.details_of("continues after its cancel"):
                for (resource,) in event_log.details_of("hands on"):
                    self.provider.exempt(resource)

        return self._report(attempt.task, result, on_accepted)

    def _run_code(self, worker, attempt):
        """Run the turn. If it was superseded, the worker notices only when it reads the history."""

        def read(request):
            self.tally["histories read again"] += 1
            request.lease_token = attempt.task.lease_token
            if isinstance(answer := self.servers.ask(ReadTask(APP, request)), PerdureError):
                raise answer
            return answer

        handler = interpreter.app.handlers[attempt.task.handler]
        try:
            return worker.take(handler, attempt, read)
        except Conflict:
            return released()

    def _report(self, task, result, on_accepted=lambda: None):
        def on_answer(response):
            (answer,) = response.answers
            require(answer.verdict != wire.VERDICT_INVALID, "a result is refused:", answer.message)
            if answer.verdict == wire.VERDICT_ACCEPTED and not answer.discards_turn:
                on_accepted()

        result.lease_token = task.lease_token
        response = self.ask(Report(APP, wire.ReportResultsRequest(results=[result])), on_answer)
        return response.answers[0]

    # What must hold whenever the run has ended.

    def _check_end(self):
        connection = self.servers.database.connection
        reader = ViewReader(connection, APP, self.servers.now, None)
        run = reader.run(self.run.id)
        run_reads.fill(connection, [run])
        unread = {each.number: each.refusal for each in signal_reads.unread_signals(connection, run, 1000)}
        output = payload_reads.payloads(connection, [(run.id, 0, Payload.OUTPUT.value)]).values()
        pieces = (
            get_history(reader, run_wire.GetHistoryRequest(run_id=run.id)).pieces
            if self._is_interrupted
            else ()
        )
        connection.rollback()

        self.note(
            "the run is", run.status, *output, sorted(run.context.values.items()), "unread:", list(unread)
        )
        self.note("stages:", *(f"{name_of(stage)}={stage.status}" for stage in run.stages.values()))
        self.tally[f"runs {run.status.lower()}"] += 1
        self.operator.check_end(run)
        self.provider.check_all_released()
        self.event_logs.check_signals(unread, was_forced=self.operator.has_forced)

        histories = [run_wire.WorkflowHistory.FromString(piece.data) for piece in pieces]
        exported = {"run_id": run.id, "scheduled_for": None, "workflows": list(map(MessageToDict, histories))}
        try:
            replay(interpreter.app, exported)
        except HistoryMismatch as mismatch:
            require(False, "the exported history does not replay:", str(mismatch))


def _key_before(run, stage, changes):
    """Return the stage's key as it was before the attempt that has completed it in this transaction, if one has."""
    attempt = changes.attempts.get((run.id, stage.position, stage.attempt_count))
    has_completed = attempt is not None and attempt.outcome == "SUCCEEDED"
    return idempotency_key(run.id, stage.key, stage.completions - has_completed)


def _position(task):
    return Token.parse(task.lease_token).position


def _name(task):
    return f"{task.handler}:{_position(task) if task.lease_token else task.stage}"


def _summary(turn):
    if turn.steps:
        yield f"asks for {[new.stage.input_json or new.stage.name for new in turn.steps]}"
    if ending := turn.WhichOneof("end"):
        yield f"ends with {ending} {turn.failure.message}"
    if turn.HasField("failure"):
        yield f"from entry {turn.failed_at}, {'un' * turn.uncompensated}compensated"

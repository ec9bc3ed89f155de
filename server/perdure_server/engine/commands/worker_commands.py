"""The commands that workers send: task requests, heartbeats, results, new stages and reads of further pages."""

from collections.abc import Iterable, Sequence

from perdure._shared import limits, validation
from perdure._shared.enums import StageStatus
from perdure._shared.errors import Conflict
from perdure.v1 import worker_service_pb2 as wire
from perdure_server.core.attempts import concurrency_slots, leases, results
from perdure_server.core.attempts.tokens import Token
from perdure_server.core.changes import EndedAttempt
from perdure_server.core.coordination import early_turns
from perdure_server.core.costs import CHUNK_COST, LINE_COST
from perdure_server.core.graph import routing
from perdure_server.core.model.run import Run
from perdure_server.core.runs.fingerprints import FINGERPRINT_FACTOR, digest
from perdure_server.core.workflows import history_pages, local_steps, local_terms
from perdure_server.engine.commands import routing_commands
from perdure_server.engine.commands.base import Command
from perdure_server.engine.dispatch import tasks
from perdure_server.engine.dispatch.task_requests import Queue, TaskRequest
from perdure_server.engine.parts import Part, cost_of_stages
from perdure_server.engine.transaction import Transaction

# Pages are small, so that the replay of a long history delays the commit loop only briefly at a time.
_HISTORY_PAGE_BYTES = 256 * limits.KIB
_SMALL_RESULT_BYTES = 4 * limits.KIB


class Lease(Command[wire.LeaseResponse]):
    """A long poll for tasks. It waits until the dispatcher has leased at least one stage to it."""

    task_request: TaskRequest

    def __init__(self, task_request: TaskRequest) -> None:
        super().__init__(task_request.app)
        self.task_request = task_request
        self.topics = [task_request]

    def answer(self, txn: Transaction) -> wire.LeaseResponse | None:
        granted = txn.tasks.get(self.task_request)
        return wire.LeaseResponse(tasks=granted) if granted else None

    def give_up(self) -> wire.LeaseResponse:
        return wire.LeaseResponse()

    def undo(self, answer: wire.LeaseResponse) -> "Report | None":
        return release_tasks(self.app, answer.tasks)


class _AttemptPart(Part):
    """A part that concerns the one attempt that a lease token names."""

    def __init__(self, app: str, lease_token: str) -> None:
        self.app = app
        self.token = Token.parse(lease_token)
        self.run_ids = (self.token.run_id,)
        # True once the token's run has been found in the caller's application. Until then the answer must not reveal
        # the run's attempts, which could belong to another application.
        self.is_known = False

    def find_run(self, txn: Transaction) -> Run | None:
        run = txn.find(self.app, self.token.run_id)
        self.is_known = run is not None
        return run


class _Renewal(_AttemptPart):
    def __init__(self, app: str, renewal: wire.Renewal) -> None:
        super().__init__(app, renewal.lease_token)
        self.state = wire.LeaseState(held=True)
        self._heartbeat_data = renewal.notes
        self._size = self._heartbeat_data.ByteSize()

    def cost(self, txn: Transaction) -> int:
        return _cost_of_heartbeat_data(self._heartbeat_data) + self._size if self._size else 0

    def can_be_skipped(self) -> bool:
        """Allow the renewal to be skipped if its run is locked, unless it carries heartbeat data.

        Otherwise one locked run would delay the whole heartbeat's answer, and the worker could lose its other
        leases.
        """
        return not self._size

    def decide(self, txn: Transaction) -> None:
        if run := self.find_run(txn):
            leases.renew(run, self.token, self._heartbeat_data, txn.ctx)
        self.state = self.look_up(txn)

    def look_up(self, txn: Transaction) -> wire.LeaseState:
        """Return the lease's current state. If the run is locked, report that the worker still holds the lease."""
        run, token, now = txn.find(self.app, self.token.run_id), self.token, txn.ctx.now
        if run is None:
            return wire.LeaseState(held=token.run_id in txn.locked)

        stage = token.stage_in(run) or token.stopping_in(run)
        if stage and stage.lease and stage.status in (StageStatus.RUNNING, StageStatus.CANCELLED):
            seconds = max(stage.lease.expires_at - now, 0)
            return wire.LeaseState(held=stage.status is StageStatus.RUNNING, lease_seconds=seconds)
        if attempt := concurrency_slots.find(run, token, txn.ctx):
            return wire.LeaseState(
                lease_seconds=(concurrency_slots.expires_at(run, attempt, txn.ctx) or now) - now
            )
        return wire.LeaseState()


class Heartbeat(Command[wire.HeartbeatResponse]):
    """Renews a worker's leases. With `wait_seconds`, it then waits until one of them is lost, as by a cancellation."""

    def __init__(self, app: str, request: wire.HeartbeatRequest) -> None:
        super().__init__(app)
        validation.check_count(len(request.leases), limits.LEASES_PER_CALL, "leases")
        self.size = request.ByteSize()
        self._renewals = [_Renewal(app, renewal) for renewal in request.leases]
        if request.wait_seconds > 0:
            self.topics = self.watched_attempts = {renewal.token.key for renewal in self._renewals}

    def parts(self) -> Sequence[Part]:
        return self._renewals

    def answer(self, txn: Transaction) -> wire.HeartbeatResponse | None:
        """Return the state of every lease, or None to keep waiting if the worker still holds them all.

        The renewals are not modified here, because this transaction may be rolled back while the command goes on
        waiting.
        """
        states, gone = [], []
        for renewal in self._renewals:
            key = renewal.token.key
            has_ended = key in txn.ctx.changes.attempts or key in txn.ended_elsewhere
            states.append(state := renewal.look_up(txn) if has_ended else renewal.state)
            if not state.held and (renewal.is_known or txn.find(self.app, key[0])):
                gone.append(key)

        if self.topics and all(state.held for state in states):
            return None

        response = wire.HeartbeatResponse(leases=states)
        ended = txn.attempts(gone)
        for renewal, state in zip(self._renewals, response.leases, strict=True):
            if not state.held and (attempt := ended.get(renewal.token.key)):
                state.MergeFrom(wire.LeaseState(outcome=f"ATTEMPT_OUTCOME_{attempt.outcome}"))
        return response

    def give_up(self) -> wire.HeartbeatResponse:
        return wire.HeartbeatResponse(leases=[renewal.state for renewal in self._renewals])


class _Result(_AttemptPart):
    def __init__(self, app: str, result: wire.Result) -> None:
        super().__init__(app, result.lease_token)
        self.digest = digest(result)
        self.message = result
        # What `decide` found. A later transaction may answer the report, and that one has not loaded this run.
        self._is_applied = self._has_kept_lease = False
        self._step_token: Token | None = None

    def cost(self, txn: Transaction) -> int:
        result = self.message
        if (size := result.ByteSize()) < _SMALL_RESULT_BYTES:
            return size
        return size + _cost_of_contents(result) + _cost_of_contents(result.local_step.result)

    def decide(self, txn: Transaction) -> None:
        self._is_applied, self._has_kept_lease, self._step_token = False, False, None
        if (run := self.find_run(txn)) is None:
            return

        stage = self.token.stage_in(run)
        lease = stage.lease if stage else None
        # The comparison is false for NaN.
        if (seconds := self.message.busy_seconds) > 0 and stage:
            txn.busy_seconds.append((Queue(self.app, stage.handler), seconds))
        self._is_applied = results.report(run, self.token, self.message, self.digest, txn.ctx)
        if stage and stage.workflow and stage.workflow.misfits and routing.may_try_other_code(stage.workflow):
            routing_commands.try_other_code(run, stage, txn)
        if self._is_applied and lease and early_turns.has_ended_at_once(run):
            txn.quick_calls[early_turns.queue_key_of(run)] += 1
            txn.early_turns |= early_turns.reported_with(self.message, run, lease)
        if (local := self.message.local_step).keeps_lease:
            self._has_kept_lease = self._is_applied and self.token.stage_in(run) is not None
        elif local.number and not local.HasField("result"):
            self._step_token = local_steps.leased_step(run, self.token, local.number)

    def answer_if_lease_is_kept(self, answer: wire.ResultAnswer, txn: Transaction) -> bool:
        """Fill in the answer and return True, if the result's turn goes on."""
        if not self._has_kept_lease:
            return False
        if (run := txn.find(self.app, self.token.run_id)) is not None:
            if (stage := self.token.stage_in(run)) is None:
                return False
            if (terms := local_terms.renew(run, stage, txn.ctx)) is not None:
                answer.local_steps.CopyFrom(terms)
        answer.verdict, answer.keeps_lease = wire.VERDICT_ACCEPTED, True
        return True

    def add_verdict(self, answer: wire.ResultAnswer, attempt: EndedAttempt | None) -> None:
        """Fill in the answer to a result that has not kept its lease, given the record of the attempt."""
        has_local_step = self.message.HasField("local_step")
        if attempt is None or attempt.result_digest != self.digest:
            answer.verdict, answer.message = wire.VERDICT_FENCED, results.SUPERSEDED
            if attempt is not None and has_local_step:
                answer.MergeFrom(wire.ResultAnswer(outcome=f"ATTEMPT_OUTCOME_{attempt.outcome}"))
        elif attempt.complaint is not None:
            answer.verdict, answer.message = wire.VERDICT_INVALID, attempt.complaint
        else:
            answer.verdict = wire.VERDICT_ACCEPTED
            if has_local_step:
                answer.discards_turn = self.message.HasField("turn") and not self._is_applied
                answer.step_lease_token = str(self._step_token or "")


class Report(Command[wire.ReportResultsResponse]):
    """Applies the results of attempts. It can carry a task request, whose tasks go back in the same reply."""

    def __init__(
        self, app: str, request: wire.ReportResultsRequest, task_request: TaskRequest | None = None
    ) -> None:
        super().__init__(app)
        most = limits.LEASES_PER_CALL if task_request is None else limits.RESULTS_WITH_LEASE
        validation.check_count(len(request.results), most, "results")
        self.task_request = task_request if task_request is not None and task_request.max_tasks else None
        self.size = request.ByteSize()
        self.results = [_Result(app, each) for each in request.results]

    def parts(self) -> Sequence[Part]:
        return self.results

    def is_still_wanted(self) -> bool:
        """Always apply the results, but lease no new tasks to a caller that has gone."""
        if self.is_abandoned:
            self.task_request = None
        return True

    def answer(self, txn: Transaction) -> wire.ReportResultsResponse:
        """Return a verdict for each result.

        Verdicts come from the record of the ended attempt, so a repeated report gets the same verdicts as the first.
        """
        response = wire.ReportResultsResponse(
            tasks=txn.tasks.get(self.task_request) if self.task_request else None
        )
        answers = [(result, response.answers.add()) for result in self.results]
        over = [
            (result, answer) for result, answer in answers if not result.answer_if_lease_is_kept(answer, txn)
        ]
        ended = txn.attempts([result.token.key for result, _ in over if result.is_known])
        for result, answer in over:
            result.add_verdict(answer, ended.get(result.token.key))
        return response

    def undo(self, answer: wire.ReportResultsResponse) -> "Report | None":
        return release_tasks(self.app, answer.tasks)


class Spawn(Command[wire.AppendStagesResponse]):
    """Adds stages to a run on behalf of a running attempt."""

    def __init__(self, app: str, request: wire.AppendStagesRequest) -> None:
        super().__init__(app)
        self.size = request.ByteSize()
        self._request = request
        self._token = Token.parse(request.lease_token)
        self.run_ids = [self._token.run_id]

    def cost(self, txn: Transaction) -> int:
        stages, notes = self._request.stages, self._request.notes
        return self.size * FINGERPRINT_FACTOR + cost_of_stages(stages) + _cost_of_heartbeat_data(notes)

    def decide(self, txn: Transaction) -> None:
        run = _run_of(self._token, self.app, txn)
        self._added = results.spawn(run, self._token, self._request.stages, self._request.notes, txn.ctx)

    def answer(self, txn: Transaction) -> wire.AppendStagesResponse:
        return wire.AppendStagesResponse(added=self._added)


class ReadTask(Command[wire.ReadTaskResponse]):
    """Reads a further page of what did not fit in a task: source outputs, or a workflow's history."""

    size = limits.REPLY_BYTES

    def __init__(self, app: str, request: wire.ReadTaskRequest) -> None:
        super().__init__(app)
        self._token = Token.parse(request.lease_token)
        self.run_ids = [self._token.run_id]
        self._offset = validation.page_number(request.page_token)
        self._cursor = (request.history.entries, request.history.steps)

    def decide(self, txn: Transaction) -> None:
        run = _run_of(self._token, self.app, txn)
        stage = self._token.stage_in(run)
        if stage is None:
            raise Conflict(results.SUPERSEDED)

        if stage.workflow is None:
            page = tasks.page_of_outputs(run, stage, self._offset, limits.REPLY_BYTES)
            outputs = page.outputs(txn.payloads(page.payload_keys()))
            self._response = wire.ReadTaskResponse(outputs=outputs, next_page_token=page.next_token)
            txn.spend(page.size // 4 + len(outputs) * LINE_COST)
        else:
            records = history_pages.page(run, stage, *self._cursor, _HISTORY_PAGE_BYTES, at_least_one=True)
            self._response = wire.ReadTaskResponse(
                records=records.records(txn.payloads(records.payload_keys()))
            )
            txn.spend(records.size // 4 + len(records.drafts) * LINE_COST)

    def answer(self, txn: Transaction) -> wire.ReadTaskResponse:
        return self._response


def release_tasks(app: str, unsent: Iterable[wire.Task]) -> Report | None:
    """Return a report that gives up the leases of tasks which never reached their worker, or None if there are none."""
    released = [wire.Result(lease_token=task.lease_token, released={}) for task in unsent]
    return Report(app, wire.ReportResultsRequest(results=released)) if released else None


def _cost_of_contents(result: wire.Result) -> int:
    started = sum(cost_of_stages(new.start_run.stages) for new in result.turn.steps)
    added = cost_of_stages(result.success.append) + cost_of_stages(result.turn.steps) + started
    return added + len(result.turn.chunks) * CHUNK_COST + _cost_of_heartbeat_data(result.notes)


def _cost_of_heartbeat_data(notes: wire.Notes) -> int:
    return (len(notes.logs) + len(notes.secrets_json)) * LINE_COST + len(notes.chunks) * CHUNK_COST


def _run_of(token: Token, app: str, txn: Transaction) -> Run:
    run = txn.find(app, token.run_id)
    if run is None:
        raise Conflict(results.SUPERSEDED)
    return run

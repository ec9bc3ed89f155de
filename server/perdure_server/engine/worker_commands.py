"""What workers ask of the commit loop."""

from collections.abc import Iterable

from perdure import _limits as limits
from perdure._enums import StageStatus
from perdure._errors import Conflict
from perdure.v1 import worker_service_pb2 as wire
from perdure_server.core import history_pages, leases, results, stopping
from perdure_server.core.fingerprints import digest
from perdure_server.core.model import Run
from perdure_server.core.tokens import Token
from perdure_server.engine import tasks
from perdure_server.engine.commands import Command
from perdure_server.engine.polls import Poll
from perdure_server.engine.step import Step

# Small enough that a long replay holds up the commit loop only briefly at a time.
_HISTORY_PAGE_BYTES = 256 * limits.KIB


class Lease(Command[wire.LeaseResponse]):
    poll: Poll

    def __init__(self, poll: Poll) -> None:
        super().__init__(poll.app)
        self.poll = poll
        self.topics = [poll]

    def answer(self, step: Step) -> wire.LeaseResponse | None:
        granted = step.tasks.get(self.poll)
        return wire.LeaseResponse(tasks=granted) if granted else None

    def give_up(self) -> wire.LeaseResponse:
        return wire.LeaseResponse()

    def undo(self, answer: wire.LeaseResponse) -> "Report | None":
        return hand_back(self.app, answer.tasks)


class Heartbeat(Command[wire.HeartbeatResponse]):
    def __init__(self, app: str, request: wire.HeartbeatRequest) -> None:
        super().__init__(app)
        limits.check_count(len(request.leases), limits.LEASES_PER_CALL, "leases")
        self.size = request.ByteSize()
        self._renewals = request.leases
        self._tokens = [Token.parse(renewal.lease_token) for renewal in request.leases]
        if request.wait_seconds > 0:
            self.topics = self.watched_attempts = {token.key for token in self._tokens}

    def run_ids(self) -> Iterable[str]:
        return (token.run_id for token in self._tokens)

    def can_do_without(self, locked: set[str]) -> bool:
        """One locked run must not cost a worker its other leases. That one is just not renewed this time."""
        pairs = zip(self._tokens, self._renewals, strict=True)
        return not any(token.run_id in locked and renewal.notes.ByteSize() for token, renewal in pairs)

    def decide(self, step: Step) -> None:
        self._states: list[wire.LeaseState] | None = None
        for token, renewal in zip(self._tokens, self._renewals, strict=True):
            if run := step.find(self.app, token.run_id):
                leases.renew(run, token, renewal.notes, step.moment)

    def answer(self, step: Step) -> wire.HeartbeatResponse | None:
        if self._states is None:
            states = self._states = self._look_up(step, self._tokens)
        else:
            ended = [
                token
                for token in self._tokens
                if token.key in step.moment.changes.attempts or token.key in step.ended_elsewhere
            ]
            changed = dict(zip(ended, self._look_up(step, ended), strict=True))
            states = [
                changed.get(token, state) for token, state in zip(self._tokens, self._states, strict=True)
            ]

        if self.topics and all(state.held for state in states):
            return None
        return wire.HeartbeatResponse(leases=states)

    def give_up(self) -> wire.HeartbeatResponse:
        return wire.HeartbeatResponse(leases=self._states)

    def _look_up(self, step: Step, tokens: list[Token]) -> list[wire.LeaseState]:
        states = {token: wire.LeaseState(held=token.run_id in step.locked) for token in tokens}
        known = [(token, run) for token in tokens if (run := step.find(self.app, token.run_id))]

        for token, run in known:
            stage = token.stage_in(run) or token.stopping_in(run)
            if stage and stage.lease and stage.status in (StageStatus.RUNNING, StageStatus.CANCELLED):
                states[token].held = stage.status is StageStatus.RUNNING
                states[token].lease_seconds = max(stage.lease.expires_at - step.moment.now, 0)
            elif attempt := stopping.find(run, token, step.moment):
                ends_at = stopping.ends_at(run, attempt, step.moment) or step.moment.now
                states[token].lease_seconds = ends_at - step.moment.now

        ended = step.attempts([token.key for token, _ in known if not states[token].held])
        for token, _ in known:
            if token.key in ended and not states[token].held:
                states[token].MergeFrom(
                    wire.LeaseState(outcome=f"ATTEMPT_OUTCOME_{ended[token.key].outcome}")
                )
        return [states[token] for token in tokens]


class Report(Command[wire.ReportResultsResponse]):
    def __init__(self, app: str, request: wire.ReportResultsRequest, poll: Poll | None = None) -> None:
        super().__init__(app)
        most = limits.LEASES_PER_CALL if poll is None else limits.RESULTS_WITH_LEASE
        limits.check_count(len(request.results), most, "results")
        self.poll = poll if poll is not None and poll.room else None
        self.size = request.ByteSize()
        self._results = [(Token.parse(each.lease_token), each, digest(each)) for each in request.results]

    def run_ids(self) -> Iterable[str]:
        return (token.run_id for token, _, _ in self._results)

    def is_still_wanted(self) -> bool:
        if self.is_abandoned:
            self.poll = None
        return True

    def decide(self, step: Step) -> None:
        for token, result, result_digest in self._results:
            if run := step.find(self.app, token.run_id):
                results.report(run, token, result, result_digest, step.moment)

    def answer(self, step: Step) -> wire.ReportResultsResponse:
        """A first report and a repeated one are answered from the same record, so they always agree."""
        ended = step.attempts(
            [token.key for token, _, _ in self._results if step.find(self.app, token.run_id)]
        )

        response = wire.ReportResultsResponse(tasks=step.tasks.get(self.poll) if self.poll else None)
        for token, _, result_digest in self._results:
            attempt = ended.get(token.key)
            if attempt is None or attempt.result_digest != result_digest:
                response.answers.add(verdict=wire.VERDICT_FENCED, message=results.SUPERSEDED)
            elif attempt.complaint is not None:
                response.answers.add(verdict=wire.VERDICT_INVALID, message=attempt.complaint)
            else:
                response.answers.add(verdict=wire.VERDICT_ACCEPTED)
        return response

    def undo(self, answer: wire.ReportResultsResponse) -> "Report | None":
        return hand_back(self.app, answer.tasks)


class Spawn(Command[wire.AppendStagesResponse]):
    def __init__(self, app: str, request: wire.AppendStagesRequest) -> None:
        super().__init__(app)
        self.size = request.ByteSize()
        self._request = request
        self._token = Token.parse(request.lease_token)

    def run_ids(self) -> Iterable[str]:
        return [self._token.run_id]

    def decide(self, step: Step) -> None:
        run = _run_of(self._token, self.app, step)
        self._added = results.spawn(run, self._token, self._request.stages, self._request.notes, step.moment)

    def answer(self, step: Step) -> wire.AppendStagesResponse:
        return wire.AppendStagesResponse(added=self._added)


class ReadTask(Command[wire.ReadTaskResponse]):
    size = limits.REPLY_BYTES

    def __init__(self, app: str, request: wire.ReadTaskRequest) -> None:
        super().__init__(app)
        self._token = Token.parse(request.lease_token)
        self._offset = limits.page_number(request.page_token)
        self._cursor = (request.history.entries, request.history.steps)

    def run_ids(self) -> Iterable[str]:
        return [self._token.run_id]

    def decide(self, step: Step) -> None:
        run = _run_of(self._token, self.app, step)
        stage = self._token.stage_in(run)
        if stage is None:
            raise Conflict(results.SUPERSEDED)

        if stage.workflow is None:
            page = tasks.page_of_outputs(run, stage, self._offset, limits.REPLY_BYTES)
            outputs = page.outputs(step.payloads(page.payload_keys()))
            self._response = wire.ReadTaskResponse(outputs=outputs, next_page_token=page.next_token)
        else:
            records = history_pages.page(run, stage, *self._cursor, _HISTORY_PAGE_BYTES, at_least_one=True)
            self._response = wire.ReadTaskResponse(
                records=records.records(step.payloads(records.payload_keys()))
            )

    def answer(self, step: Step) -> wire.ReadTaskResponse:
        return self._response


def hand_back(app: str, unsent: Iterable[wire.Task]) -> Report | None:
    released = [wire.Result(lease_token=task.lease_token, released={}) for task in unsent]
    return Report(app, wire.ReportResultsRequest(results=released)) if released else None


def _run_of(token: Token, app: str, step: Step) -> Run:
    run = step.find(app, token.run_id)
    if run is None:
        raise Conflict(results.SUPERSEDED)
    return run

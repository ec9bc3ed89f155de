"""What is acknowledged is stored, and a repeated request gets the same answer."""

from perdure._errors import Conflict, Unavailable
from perdure.v1 import worker_service_pb2 as wire
from perdure_server.core.moment import Payload
from perdure_server.core.tokens import Token
from perdure_server.engine.control_commands import Cancel, Signal
from perdure_server.engine.run_commands import AwaitRun, Start
from perdure_server.engine.worker_commands import Report
from tests.simulation.timeline import require


class Answers:
    def __init__(self, timeline, stored, tally):
        self._timeline = timeline
        self._stored = stored
        self._tally = tally
        self._first = {}
        self._leased = set()

    def check(self, command, answer):
        """Called as the answer leaves the engine."""
        self._timeline.note("answer", type(command).__name__, answer)
        if isinstance(answer, Exception):
            require(isinstance(answer, Unavailable | Conflict), "a sound request was refused:", answer)
            is_repeat = isinstance(answer, Conflict) and command.request_id in self._first
            require(not is_repeat, "a repeat of an accepted request was refused:", answer)
            return

        if command.request_id:
            self._same_as_before(command.request_id, answer)
        for task in getattr(answer, "tasks", ()):
            self._task(Token.parse(task.lease_token))

        match command:
            case Start():
                self._start(command.request, answer)
            case Signal():
                self._signal(command.request)
            case Cancel():
                status = self._stored.runs[command.request.run_id].status
                require(
                    status in ("CANCELLING", "CANCELLED"), "an acknowledged cancel is not stored:", status
                )
            case Report():
                self._report(command, answer)
            case AwaitRun():
                self._standing(self._stored.runs[command.watched_run], answer)

    def _same_as_before(self, key, answer):
        self._tally["repeats answered"] += key in self._first
        first = self._first.setdefault(key, answer)
        require(answer == first, "a repeated request got another answer:", key, first, answer)

    def _task(self, token):
        stage = self._stored.stages[token.run_id].get(token.position)
        is_stored = stage is not None and stage.attempt_count >= token.attempt
        require(is_stored, "a lease that was handed out is not stored:", token)
        require(token.key not in self._leased, "one attempt was handed out twice:", token)
        self._leased.add(token.key)

    def _start(self, request, answer):
        found = [run.id for run in self._stored.runs.values() if run.name == request.pipeline.name]
        require(found == [answer.run_id], "an acknowledged start is not stored once:", answer.run_id, found)

    def _signal(self, request):
        stored, run_id = self._stored, request.run_id
        payloads = [stored.payload(run_id, number, Payload.SIGNAL) for number in stored.signals[run_id]]
        require(
            payloads.count(request.payload_json) == 1, "an acknowledged signal is not stored once:", request
        )

    def _report(self, command, answer):
        for (token, _, digest), each in zip(command._results, answer.answers, strict=True):
            require(each.verdict != wire.VERDICT_INVALID, "a sound result was refused:", each.message)
            attempt = self._stored.attempts.get(token.key)
            is_stored = attempt is not None and attempt.result_digest == digest
            is_accepted = each.verdict == wire.VERDICT_ACCEPTED

            require(is_stored or not is_accepted, "an acknowledged result is not stored:", token)
            require(is_accepted or not is_stored, "a result that counted was answered as fenced:", token)
            self._same_as_before((token, digest), each.verdict)
            self._tally["results fenced"] += not is_accepted

    def _standing(self, run, standing):
        require(standing.version <= run.version, "a caller was told of a version that is not stored:", run.id)
        if standing.status.is_terminal:
            require(standing.status is run.status, "a caller was told of an end that is not stored:", run.id)
        if standing.output_json:
            output = self._stored.payload(run.id, run.result_position, Payload.OUTPUT)
            require(standing.output_json == output, "a caller got another result than is stored:", run.id)

"""Checks the engine's replies: what is acknowledged is stored, and a repeated request gets the same answer."""

from perdure._shared.errors import Conflict, NotFound, Unavailable
from perdure.v1 import worker_service_pb2 as wire
from perdure_server.core.attempts.tokens import Token
from perdure_server.core.payloads import Payload
from perdure_server.engine.commands.call_commands import SendToEntity
from perdure_server.engine.commands.control_commands import Signal
from perdure_server.engine.commands.run_commands import AwaitRun, Start
from perdure_server.engine.commands.schedule_commands import Trigger
from perdure_server.engine.commands.worker_commands import Report
from tests.simulation.checks import local_steps
from tests.simulation.coordination.callers import EntityCall
from tests.simulation.timeline import require


class Answers:
    def __init__(self, timeline, stored, local_steps, tally):
        self._local_steps = local_steps
        self._timeline = timeline
        self._stored = stored
        self._tally = tally
        self._first = {}
        self._leased = set()
        self.deleted_runs = set()
        # Each command that promised to have stored something, with its answer.
        self._acknowledged = []
        # The calls that were waiting when the database lost data. They may be told of a version that is gone.
        self._outdated = set()

    def snapshot(self):
        return dict(self._first), set(self._leased), set(self.deleted_runs), list(self._acknowledged)

    def restore_snapshot(self, snapshot, waiting):
        """Forget what was acknowledged after the snapshot, and check that everything from before it is still stored."""
        self._first, self._leased, self.deleted_runs, self._acknowledged = snapshot
        self._outdated.update(waiting)
        self.check_all_again()

    def note_commit(self, commit):
        self.deleted_runs.update(commit.deleted_runs)
        require(self.deleted_runs.isdisjoint(commit.runs), "a deleted run came back:", *commit.runs)

    def check(self, command, answer):
        """Check an answer at the moment that the engine gives it."""
        self._timeline.note("answer", type(command).__name__, answer)
        if isinstance(answer, Exception):
            self._refusal(command, answer)
            return

        for task in getattr(answer, "tasks", ()):
            self._task(Token.parse(task.lease_token))
        self._local_steps.check_answer(command, answer)
        if command.request_id:
            self._same_as_before(command.request_id, answer)

        match command:
            case Report():
                self._report(command, answer)
            case AwaitRun():
                self._awaited_state(command, answer)
            case EntityCall():
                # A wait that times out names the run that it began with, which the database may have lost since.
                if command not in self._outdated or answer[1].status.is_terminal:
                    self.check(command.send, answer[0])
                self._awaited_state(command, answer[1])

        if command.request_id or isinstance(command, Report):
            self._acknowledged.append((command, answer))
            self._is_kept(command, answer)

    def check_all_again(self):
        for command, answer in self._acknowledged:
            self._is_kept(command, answer)

    def _refusal(self, command, error):
        require(isinstance(error, Unavailable | Conflict | NotFound), "a sound request was refused:", error)
        is_repeat = not isinstance(error, Unavailable) and command.request_id in self._first
        require(not is_repeat, "a repeat of an accepted request was refused:", error)

        if isinstance(error, NotFound) and str(error).startswith("there is no run"):
            run_id = command.watched_run or command.request.run_id
            require(run_id not in self._stored.runs, "a stored run was not found:", run_id)

    def _is_kept(self, command, answer):
        stored = self._stored
        if command.request_id:
            is_stored = command.request_id in stored.receipts
            require(is_stored, "an acknowledged request is not stored:", command.request)

        match command:
            case Start() | Trigger() | SendToEntity() if answer.run_id in self.deleted_runs:
                pass
            case Start():
                self._start(command.request, answer)
            case Trigger() | SendToEntity():
                require(
                    answer.run_id in stored.runs, "a triggered run or a call is not stored:", answer.run_id
                )
            case Signal() if command.request.run_id not in self.deleted_runs:
                self._signal(command.request)
            case Report():
                for result, each in zip(command.results, answer.answers, strict=True):
                    if result.token.run_id not in self.deleted_runs:
                        local_steps.check_is_stored(stored, result, each)
                for token, digest, verdict in self._verdicts(command, answer):
                    attempt = stored.attempts.get(token.key)
                    is_stored = attempt is not None and attempt.result_digest == digest
                    is_accepted = verdict == wire.VERDICT_ACCEPTED
                    require(is_stored or not is_accepted, "an acknowledged result is not stored:", token)
                    require(
                        is_accepted or not is_stored, "a result that counted was answered as fenced:", token
                    )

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
        if request.pipeline.key:
            require(answer.run_id in self._stored.runs, "an acknowledged start is not stored:", answer.run_id)
            return
        found = [run.id for run in self._stored.runs.values() if run.name == request.pipeline.name]
        require(found == [answer.run_id], "an acknowledged start is not stored once:", answer.run_id, found)

    def _signal(self, request):
        stored, run_id = self._stored, request.run_id
        payloads = [stored.payload(run_id, number, Payload.SIGNAL) for number in stored.signals[run_id]]
        require(
            payloads.count(request.payload_json) == 1, "an acknowledged signal is not stored once:", request
        )

    def _report(self, command, answer):
        for each in answer.answers:
            require(each.verdict != wire.VERDICT_INVALID, "a sound result was refused:", each.message)
        for token, digest, verdict in self._verdicts(command, answer):
            self._same_as_before((token, digest), verdict)
            self._tally["results fenced"] += verdict != wire.VERDICT_ACCEPTED

    def _verdicts(self, command, answer):
        """Yield the token, digest and verdict of each result.

        Skip those of deleted runs, whose attempts are deleted too, and those that did not ask to end their attempts.
        """
        for result, each in zip(command.results, answer.answers, strict=True):
            if result.token.run_id not in self.deleted_runs and not result.message.local_step.keeps_lease:
                yield result.token, result.digest, each.verdict

    def _awaited_state(self, command, standing):
        """Check the answer to a wait for a run.

        The run may have been rerun or deleted since the commit that the answer describes.
        """
        run_id = command.watched_run
        if not standing.status.is_terminal:
            # A wait that times out reports the state that the run had when the wait began.
            if run_id in self.deleted_runs or command in self._outdated:
                return
            is_stored = standing.version <= getattr(self._stored.runs.get(run_id), "version", 0)
            require(is_stored, "a caller was told of a version that is not stored:", run_id)
            return

        status, result = self._stored.ends.get((run_id, standing.version), (None, None))
        require(standing.status is status, "a caller was told of an end that is not stored:", run_id)
        require(standing.output_json in ("", result), "a caller got another result than is stored:", run_id)

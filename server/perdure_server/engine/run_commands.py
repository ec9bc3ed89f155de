"""What clients ask of the commit loop."""

from collections.abc import Iterable
from typing import NamedTuple

from perdure import _limits as limits
from perdure._enums import RunStatus
from perdure._errors import AlreadyExists
from perdure.v1 import log_service_pb2, run_service_pb2
from perdure_server.core import notes, runs
from perdure_server.core.fingerprints import fingerprint
from perdure_server.core.moment import Payload
from perdure_server.engine.commands import Command, Mutation
from perdure_server.engine.parking import RunEnded
from perdure_server.engine.step import Step


class Start(Mutation[run_service_pb2.StartRunResponse]):
    reply_type = run_service_pb2.StartRunResponse

    def __init__(self, app: str, request: run_service_pb2.StartRunRequest) -> None:
        super().__init__(app, request)
        limits.check_text(request.idempotency_key, "idempotency_key")
        self._request = request

    def apply(self, step: Step) -> run_service_pb2.StartRunResponse:
        pipeline, key = self._request.pipeline, self._request.idempotency_key

        if key and (existing := step.run_with_key(self.app, key)):
            if existing.fingerprint != fingerprint(pipeline):
                raise AlreadyExists(
                    f"idempotency_key {key!r} belongs to run {existing.id}, "
                    "which was started with a different request"
                )
            return self.reply_type(run_id=existing.id, existed=True)

        run = runs.start(self.app, pipeline, key, step.moment)
        step.add(run)
        return self.reply_type(run_id=run.id)


class Cancel(Mutation[run_service_pb2.CancelRunResponse]):
    reply_type = run_service_pb2.CancelRunResponse

    def __init__(self, app: str, request: run_service_pb2.CancelRunRequest) -> None:
        super().__init__(app, request)
        self._run_id = request.run_id

    def run_ids(self) -> Iterable[str]:
        return [self._run_id]

    def apply(self, step: Step) -> run_service_pb2.CancelRunResponse:
        run = step.get(self.app, self._run_id)
        runs.cancel(run, step.moment)
        return self.reply_type(status=f"RUN_STATUS_{run.status}")


class WriteLog(Mutation[log_service_pb2.WriteLogResponse]):
    reply_type = log_service_pb2.WriteLogResponse

    def __init__(self, app: str, request: log_service_pb2.WriteLogRequest) -> None:
        super().__init__(app, request)
        self._request = request

    def apply(self, step: Step) -> log_service_pb2.WriteLogResponse:
        request = self._request
        notes.log_outside_runs(self.app, request.message, request.level, request.labels, step.moment)
        return self.reply_type()


class Ending(NamedTuple):
    status: RunStatus
    output_json: str = ""


class AwaitEnd(Command[Ending]):
    """Waits for a run to end. Its status is open if the wait ran out."""

    def __init__(self, app: str, run_id: str, *, with_output: bool) -> None:
        super().__init__(app)
        self.topics = [RunEnded(run_id)]
        self._run_id = run_id
        self._with_output = with_output

    def run_ids(self) -> Iterable[str]:
        return [self._run_id]

    def decide(self, step: Step) -> None:
        self._status = step.get(self.app, self._run_id).status

    def answer(self, step: Step) -> Ending | None:
        run = step.get(self.app, self._run_id)
        if not run.status.is_terminal:
            return None
        if run.status is not RunStatus.COMPLETED or not self._with_output:
            return Ending(run.status)

        key = (run.id, run.result_position, Payload.OUTPUT.value)
        return Ending(run.status, step.payloads([key]).get(key, "null"))

    def give_up(self) -> Ending:
        return Ending(self._status)

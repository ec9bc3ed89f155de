"""The commands that start a run, wait for a run, and write a log line that belongs to no run."""

from math import inf
from typing import NamedTuple

from perdure._shared import limits, validation
from perdure._shared.enums import RunStatus
from perdure._shared.errors import AlreadyExists
from perdure.v1 import log_service_pb2, run_service_pb2
from perdure_server.core.attempts import heartbeat_data
from perdure_server.core.payloads import Payload, PayloadKey
from perdure_server.core.runs import starting
from perdure_server.core.runs.fingerprints import FINGERPRINT_FACTOR, fingerprint
from perdure_server.engine.commands.base import Command, Mutation
from perdure_server.engine.parts import cost_of_stages
from perdure_server.engine.transaction import Transaction
from perdure_server.engine.waiters import RUN_CHANGED, RUN_ENDED

_OUTPUT = Payload.OUTPUT.value


class Start(Mutation[run_service_pb2.StartRunResponse]):
    reply_type = run_service_pb2.StartRunResponse
    is_sheddable = True

    def __init__(self, app: str, request: run_service_pb2.StartRunRequest) -> None:
        super().__init__(app, request)
        validation.check_text(request.idempotency_key, "idempotency_key")
        self.idempotency_key = request.idempotency_key

    def cost(self, txn: Transaction) -> int:
        size = self.size * (FINGERPRINT_FACTOR if self.idempotency_key else 1)
        return size + cost_of_stages(self.request.pipeline.stages)

    def apply(self, txn: Transaction) -> run_service_pb2.StartRunResponse:
        pipeline, key = self.request.pipeline, self.idempotency_key
        if key and (existing := txn.run_with_key(self.app, key)):
            if existing.fingerprint != fingerprint(pipeline):
                raise AlreadyExists(
                    f"idempotency_key {key!r} belongs to run {existing.id}, "
                    "which was started with a different request"
                )
            return self.reply_type(run_id=existing.id, existed=True)

        run = starting.start(
            self.app, pipeline, key, txn.ctx, self.request.traceparent, self.request.tracestate
        )
        txn.add(run)
        return self.reply_type(run_id=run.id)


class WriteLog(Mutation[log_service_pb2.WriteLogResponse]):
    reply_type = log_service_pb2.WriteLogResponse

    def apply(self, txn: Transaction) -> None:
        request = self.request
        heartbeat_data.log_outside_runs(self.app, request.message, request.level, request.labels, txn.ctx)


class RunState(NamedTuple):
    """The answer of `AwaitRun`."""

    status: RunStatus
    version: int
    # None if the output was requested but is too large for the commit loop to read. The caller then reads it itself.
    output_json: str | None = ""


class AwaitRun(Command[RunState]):
    """Waits until a run has ended or, if `after_version` is given, until the run's version is greater than that."""

    def __init__(
        self, app: str, run_id: str, *, with_output: bool = False, after_version: int | None = None
    ) -> None:
        super().__init__(app)
        self.topics = [(RUN_ENDED if after_version is None else RUN_CHANGED, run_id)]
        self.watched_run = run_id
        self._with_output = with_output
        # SQLite reads a whole output just to find its size. So the command is given a nominal size, which limits how
        # many such commands go into one batch.
        self.size = 128 * limits.KIB if with_output else 0
        self._after_version = inf if after_version is None else after_version

    def decide(self, txn: Transaction) -> None:
        self._first_state: RunState | None = None

    def payload_keys(self, txn: Transaction) -> list[PayloadKey]:
        run = txn.find_read_only(self.app, self.watched_run)
        if run is None or run.status is not RunStatus.COMPLETED or not self._with_output:
            return []
        return [(run.id, run.result_position, _OUTPUT)]

    def answer(self, txn: Transaction) -> RunState | None:
        run = txn.find_read_only(self.app, self.watched_run) or txn.get(self.app, self.watched_run)
        if run.operation is not None:
            # A large operation is still writing this run. Do not report its new state until all of it is written.
            self._first_state = self._first_state or RunState(RunStatus.RUNNING, run.version - 1)
            return None
        if run.status is RunStatus.COMPLETED and self._with_output:
            output = txn.answer_payloads.get((run.id, run.result_position, _OUTPUT))
            return RunState(run.status, run.version, output)
        if run.status.is_terminal or run.version > self._after_version:
            return RunState(run.status, run.version)

        # Keep only the state that the command's first transaction saw, for `give_up`. A later transaction could be
        # rolled back while the command goes on waiting, and its state must not be reported.
        self._first_state = self._first_state or RunState(run.status, run.version)
        return None

    def give_up(self) -> RunState:
        assert self._first_state is not None
        return self._first_state

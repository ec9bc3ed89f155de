"""The commands that start a run, wait for a run, and write a log line that belongs to no run."""

from math import inf
from typing import Any, NamedTuple

from perdure._shared import limits, validation
from perdure._shared.enums import RunStatus
from perdure.v1 import log_service_pb2, run_service_pb2
from perdure_server.core.attempts import heartbeat_data
from perdure_server.core.coordination import starts
from perdure_server.core.model.admission import AdmissionQueue
from perdure_server.core.payloads import Payload, PayloadKey
from perdure_server.core.runs.fingerprints import FINGERPRINT_FACTOR
from perdure_server.engine.commands.base import Command, Mutation, Reply
from perdure_server.engine.coordination.store import Store
from perdure_server.engine.parts import cost_of_stages
from perdure_server.engine.transaction import Transaction
from perdure_server.engine.waiters import RUN_CHANGED, RUN_ENDED

_OUTPUT = Payload.OUTPUT.value


class StartsRun(Mutation[Reply]):
    """A mutation that starts a run, unless it finds one to use."""

    is_sheddable = True

    def __init__(self, request: Any, start: starts.Start) -> None:
        super().__init__(start.app, request)
        self.idempotency_key, self._start = start.idempotency_key, start
        if name := start.queue_name:
            validation.check_name(start.pipeline.name, "the pipeline's name")
            validation.check_name(start.pipeline.key, "key")
            self.queue_key = (start.app, name)
        if name := start.delayed_queue_name:
            self.second_queue_key = (start.app, name)

    def choose_runs(self, queue: AdmissionQueue) -> None:
        self.run_ids = list(filter(None, [starts.likely_deciding_run_id(self._start, queue)]))

    def cost(self, txn: Transaction) -> int:
        size = self.size * (FINGERPRINT_FACTOR if self.idempotency_key else 1)
        if self.queue_key is not None:
            # A large operation would keep the follow-up that it is waiting for from being done, so wait beforehand.
            store = Store(txn)
            starts.deciding_run(self._start, store.queue(*self.queue_key), store, txn.ctx)
        return size + cost_of_stages(self._start.pipeline.stages)

    def apply(self, txn: Transaction) -> Reply:
        run_id, existed = starts.start(self._start, Store(txn), txn.ctx)
        if not existed:
            txn.runs[run_id] = txn.ctx.changes.runs[run_id]
        fields: dict[str, Any] = {"run_id": run_id, "existed": existed}
        return self.reply_type(**fields)


class Start(StartsRun[run_service_pb2.StartRunResponse]):
    reply_type = run_service_pb2.StartRunResponse

    def __init__(self, app: str, request: run_service_pb2.StartRunRequest) -> None:
        key = request.idempotency_key
        validation.check_text(key, "idempotency_key")
        super().__init__(
            request, starts.Start(app, request.pipeline, key, request.traceparent, request.tracestate)
        )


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
        self._first_state: RunState | None = None

    def begin_wait(self, txn: Transaction) -> None:
        self._first_state = None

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

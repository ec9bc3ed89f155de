"""Stores a pipeline that is to be started later, as a DEFINITION payload. No view shows it, since it has secrets."""

from base64 import b64decode, b64encode

from perdure.v1.pipeline_pb2 import Pipeline
from perdure_server.core.coordination.store import CoordinationStore
from perdure_server.core.costs import STAGE_COST
from perdure_server.core.decision import DecisionContext
from perdure_server.core.model.run import Run
from perdure_server.core.payloads import Payload
from perdure_server.core.runs.fingerprints import FINGERPRINT_FACTOR


def store(run: Run, position: int, pipeline: Pipeline, ctx: DecisionContext) -> None:
    ctx.store(
        (run.id, position, Payload.DEFINITION.value), f'"{b64encode(pipeline.SerializeToString()).decode()}"'
    )


def read(run: Run, position: int, stored: CoordinationStore) -> Pipeline:
    return Pipeline.FromString(serialized(stored.payload((run.id, position, Payload.DEFINITION.value))))


def serialized(payload: str) -> bytes:
    return b64decode(payload[1:-1])


def start_cost(pipeline: Pipeline) -> int:
    return pipeline.ByteSize() * FINGERPRINT_FACTOR + len(pipeline.stages) * STAGE_COST

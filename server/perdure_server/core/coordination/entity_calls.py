"""Starts and reruns the calls of entities. A call is a run with one stage, which is queued on the entity's key."""

from collections.abc import Iterator
from contextlib import contextmanager

from perdure._shared import limits, run_requests, step_identity
from perdure._shared.errors import InvalidRequest
from perdure.v1 import pipeline_pb2, run_request_pb2
from perdure_server.core import hints
from perdure_server.core.coordination import admission, entity_state
from perdure_server.core.coordination.starts import Start
from perdure_server.core.coordination.store import CoordinationStore
from perdure_server.core.decision import DecisionContext
from perdure_server.core.model.entity import EntityCall
from perdure_server.core.model.run import Run


def as_start(app: str, call: run_request_pb2.EntityCall, input_json: str, trace: tuple[str, str]) -> Start:
    run_requests.check_entity_call(call)
    name, key, method = call.entity.name, call.entity.key, run_requests.method_of(call)
    pipeline = pipeline_pb2.Pipeline(
        name=name,
        key=key,
        if_open=pipeline_pb2.IF_OPEN_QUEUE,
        delay_seconds=call.delay_seconds,
    )

    stage = pipeline.stages.add(name=f"{name}.{method}"[-limits.NAME_LENGTH :])
    if not call.delete:
        stage.handler = run_requests.entity_handler(name)
        stage.input_json, stage.input_hints = input_json, hints.of(input_json)
    elif input_json:
        raise InvalidRequest("a call that deletes an entity takes no input")
    else:
        stage.sleep_seconds = 0

    # A call's id is unique within its entity, and an idempotency key within the application.
    idempotency_key = call.id and f"{call.id} ({step_identity.digest(repr((name, key)))})"
    return Start(app, pipeline, idempotency_key, *trace, EntityCall(method, call.delete, call.method_exists))


@contextmanager
def rerunning(run: Run, store: CoordinationStore, ctx: DecisionContext) -> Iterator[None]:
    """Wrap a rerun. If it reopens a call that had begun, that call gets its key back before any other can take it."""
    call = run.entity_call
    if call is None or not run.status.is_terminal:
        yield
        return

    queue = store.queue(run.app, run.key_queue or "")
    entity_state.check_rerun(run, call, store.entity(entity_state.key_of(run)), queue, ctx.now)
    yield
    if call.has_begun and run.is_waiting:
        admission.join(run, queue, store, ctx)
        entity_state.claim(run, call, store, ctx)

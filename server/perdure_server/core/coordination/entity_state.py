"""Hands an entity's state to each of its calls, and commits the state that a call leaves.

A call copies the state when it begins, so that its history can always be replayed. The new state is written in the
transaction that completes the call's run. Only one call has the entity's key at a time, so the entity's row needs no
lock of its own.
"""

from perdure._shared import limits, validation
from perdure._shared.enums import RunStatus, StageStatus
from perdure._shared.errors import Conflict, InvalidRequest, TooLarge
from perdure.v1.worker_service_pb2 import TurnResult
from perdure.v1.workflow_pb2 import EntityUpdate
from perdure_server.core import hints
from perdure_server.core.attempts import failures
from perdure_server.core.changes import Inheritance, Transfer
from perdure_server.core.coordination.store import CoordinationStore
from perdure_server.core.costs import LINE_COST
from perdure_server.core.decision import DecisionContext
from perdure_server.core.model.admission import AdmissionQueue
from perdure_server.core.model.entity import Entity, EntityCall, EntityKey
from perdure_server.core.model.run import Run
from perdure_server.core.payloads import Payload, PayloadKey

# A row with no state is kept for this long, to say which call was the last to begin.
_STATELESS_SECONDS = 7 * 86400


def key_of(run: Run) -> EntityKey:
    return (run.app, run.name, run.key or "")


def begin(run: Run, call: EntityCall, store: CoordinationStore, ctx: DecisionContext) -> bytes | None:
    """Give the call its copy of the state. Return the error with which the call must fail, if any."""
    if not call.has_begun:
        entity = claim(run, call, store, ctx)
        call.has_begun = True
        if entity.state_size and not call.deletes:
            call.state_size = entity.state_size
            ctx.copy(entity.state_key, _payload_key(run, Payload.STATE), entity.state_size)
            ctx.changes.inherited_masks.append(
                Inheritance(run.id, entity.state_id, transfer=Transfer.FROM_STATE)
            )

    try:
        size = call.state_size + run.stages[0].input_size
        validation.check_size(
            size, limits.STATE_AND_INPUT_BYTES, "the entity's state, with the call's input,"
        )
    except TooLarge as error:
        return failures.stored(failures.from_refusal(error))
    return None


def claim(run: Run, call: EntityCall, store: CoordinationStore, ctx: DecisionContext) -> Entity:
    """Record in the entity's row that the call is its latest. The entity can't expire until the call has ended."""
    entity = store.entity(key_of(run))
    if entity is None or entity.has_expired(ctx.now):
        entity = _without_state(run, entity, ctx)
    entity = entity._replace(last_call=run.id, expires_at=None)
    call.claim = [entity.state_id, entity.state_size, entity.last_call, entity.updated_at, entity.idle_ttl]
    _write(entity, ctx)
    return entity


def check_turn(turn: TurnResult) -> None:
    if turn.HasField("continue_input_json"):
        raise InvalidRequest("an entity's method cannot continue as new")
    if turn.HasField("output_json"):
        hints.check(hints.attach(turn.entity.state_json, turn.entity.state_hints), "the entity's state")
        if turn.entity.HasField("idle_ttl_seconds"):
            validation.check_seconds(turn.entity.idle_ttl_seconds, "idle_ttl")


def replace_copy(run: Run, call: EntityCall, text: str, ctx: DecisionContext) -> None:
    """Replace the call's copy of the state with one that has the defaults which the code generated."""
    call.state_size = hints.size_with(text)
    ctx.store(_payload_key(run, Payload.STATE), text)


def keep_update(run: Run, call: EntityCall, update: EntityUpdate, ctx: DecisionContext) -> None:
    """Keep what the method has left. It counts only if the run completes, which may be later, or never."""
    text = hints.attach(update.state_json, update.state_hints)
    call.new_state_size = hints.size_with(text)
    call.new_idle_ttl = update.idle_ttl_seconds if update.HasField("idle_ttl_seconds") else None
    ctx.store(_payload_key(run, Payload.NEW_STATE), text)


def finish(run: Run, call: EntityCall, ctx: DecisionContext) -> None:
    """Write the entity's row for a call whose run has just ended, with the new state if the call has completed."""
    if call.claim is None:
        return
    entity, call.claim = Entity(*key_of(run), *call.claim), None
    new_state = _payload_key(run, Payload.NEW_STATE)

    if run.status is RunStatus.COMPLETED and run.stages[0].status is StageStatus.COMPLETED:
        if call.deletes:
            entity = _without_state(run, entity, ctx)._replace(last_call=run.id)
        elif call.new_state_size:
            ctx.copy(new_state, entity.state_key, call.new_state_size)
            # The entity's own payload won't do, since a later call may replace it in this same transaction.
            given = (entity.key, ctx.changes.payloads.get(new_state, new_state))
            ctx.changes.inherited_masks.append(Inheritance(entity.state_id, run.id, given, Transfer.TO_STATE))
            entity = entity._replace(
                state_size=call.new_state_size, updated_at=ctx.now, idle_ttl=call.new_idle_ttl
            )

    if call.new_state_size and ctx.changes.payloads.pop(new_state, None) is None:
        ctx.changes.dropped_new_states[run.id, 0] = call.new_state_size
    call.new_state_size = 0
    lifetime = entity.idle_ttl if entity.state_size else _STATELESS_SECONDS
    _write(entity._replace(expires_at=lifetime and ctx.now + lifetime), ctx)


def check_rerun(run: Run, call: EntityCall, entity: Entity | None, queue: AdmissionQueue, now: float) -> None:
    """Raise `Conflict` if an ended call can't run again, as when the state may no longer be what it began with."""
    if run.status is RunStatus.COMPLETED:
        raise Conflict(
            f"run {run.id} is a call that has completed, and has changed its entity; make a new call"
        )
    if call.caller:
        raise Conflict(
            f"run {run.id} is a call that run {call.caller} made, and a rerun of that run would make it again; "
            "rerun that one if it has failed, or else make a new call"
        )
    if call.has_begun:
        later = queue.holder or (entity and entity.last_call != run.id and entity.last_call)
    else:
        later = entity and entity.last_call > run.id and entity.last_call
    if later:
        raise Conflict(
            f"run {run.id} is a call of an entity, whose later call {later} has begun; make a new call"
        )
    if call.has_begun and not queue.is_empty:
        raise Conflict(
            f"run {run.id} is a call of an entity, whose next call is about to begin; make a new call"
        )
    if call.has_begun and call.state_size and (entity is None or entity.has_expired(now)):
        raise Conflict(f"run {run.id} is a call of an entity that has expired since; make a new call")


def _without_state(run: Run, former: Entity | None, ctx: DecisionContext) -> Entity:
    if former is not None:
        ctx.changes.dropped_states.append(former.state_id)
    return Entity(*key_of(run), state_id=ctx.ids.make(ctx.now))


def _write(entity: Entity, ctx: DecisionContext) -> None:
    ctx.changes.entities[entity.app, entity.name, entity.key] = entity
    ctx.spend(LINE_COST)


def _payload_key(run: Run, kind: Payload) -> PayloadKey:
    return (run.id, 0, kind.value)

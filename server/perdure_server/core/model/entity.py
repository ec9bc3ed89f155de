"""The records of an entity and of its calls. See `coordination/entity_state.py`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from perdure_server.core.payloads import Payload, PayloadKey

# An application, an entity's name and its key.
EntityKey = tuple[str, str, str]


class Entity(NamedTuple):
    """An entity's row. Only the call that has the entity's key may write it."""

    app: str
    name: str
    key: str
    # The state, and the secrets that views must mask in it, are stored under this id as a run's would be. An entity
    # that is deleted gets a new id, so that the old rows can be removed in the background.
    state_id: str
    # 0 if the entity has no state, because it was deleted or none of its calls has completed.
    state_size: int = 0
    # The id of the latest call that has begun.
    last_call: str = ""
    updated_at: float | None = None
    idle_ttl: float | None = None
    # When the row may be deleted. It is None while a call runs.
    expires_at: float | None = None

    @property
    def state_key(self) -> PayloadKey:
        return (self.state_id, 0, Payload.STATE.value)

    def has_expired(self, now: float) -> bool:
        return self.expires_at is not None and self.expires_at <= now

    def has_state(self, now: float) -> bool:
        return self.state_size > 0 and not self.has_expired(now)


@dataclass(slots=True)
class EntityCall:
    """The extra record of a run that is a call of an entity. The run has the entity's name and key."""

    method: str
    deletes: bool = False
    # See `EntityCall.method_exists` in the contract.
    method_exists: bool = False
    # The run whose step made the call, unless the call has an id of the code's choosing, which others may share.
    caller: str = ""

    # The call has taken its copy of the state, which is its STATE payload. The size is 0 if the entity had no state.
    has_begun: bool = False
    state_size: int = 0
    # The entity's row as the call wrote it, from its `state_id` on. It is set while only this call may change the row,
    # so that the call's end can write the row again without reading it.
    claim: list[Any] | None = None

    # What the method left when it returned: the size of its NEW_STATE payload, and the entity's idle TTL.
    new_state_size: int = 0
    new_idle_ttl: float | None = None

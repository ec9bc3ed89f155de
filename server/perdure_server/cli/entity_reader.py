"""Reads entities with their secrets masked, which a viewer's API key may do. The SDK's own reads are unmasked."""

from dataclasses import dataclass
from datetime import UTC, datetime

from perdure._client.drivers import BlockingDriver, Call, CallSequence, SubClient, operation, pages
from perdure.v1 import entity_service_pb2 as wire
from perdure.v1.run_request_pb2 import EntityId


@dataclass(frozen=True)
class EntitySummary:
    name: str
    key: str
    updated_at: datetime
    expires_at: datetime | None
    state_bytes: int


class EntityReader(SubClient, BlockingDriver):
    @operation
    def first(self, name: str, prefix: str, limit: int) -> CallSequence[list[EntitySummary]]:
        """Return the first entities that have state, in order of name and key. An empty `name` matches all."""
        request = wire.ListEntitiesRequest(name=name, key_prefix=prefix)
        return [_summary(each) for each in (yield from pages("ListEntities", request, "entities", limit))]

    @operation
    def read(self, name: str, key: str) -> CallSequence[tuple[EntitySummary | None, str]]:
        """Return the entity's summary and its state as JSON, or None and "null" if it has no state."""
        reply = yield Call("GetEntity", wire.GetEntityRequest(entity=EntityId(name=name, key=key)))
        return (_summary(reply.summary), reply.state_json) if reply.HasField("summary") else (None, "null")


def _summary(entity: wire.EntitySummary) -> EntitySummary:
    return EntitySummary(
        entity.name,
        entity.key,
        entity.updated_at.ToDatetime(UTC),
        entity.expires_at.ToDatetime(UTC) if entity.HasField("expires_at") else None,
        entity.state_bytes,
    )

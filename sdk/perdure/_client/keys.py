"""`client.keys`: the API keys with which clients and workers call the server."""

import builtins
from dataclasses import dataclass, field
from datetime import UTC, datetime

from perdure._client.drivers import (
    AsyncDriver,
    BlockingDriver,
    Call,
    CallSequence,
    SubClient,
    operation,
    pages,
)
from perdure._client.request_ids import request_id
from perdure._client.wire_enums import member_of
from perdure._shared import validation
from perdure._shared.api_keys import new_key
from perdure._shared.enums import Role
from perdure._shared.errors import InvalidRequest
from perdure.v1 import key_service_pb2 as wire


@dataclass(frozen=True)
class KeyView:
    """An API key's details, without the key itself. `id` identifies the key, and is not secret."""

    id: str
    app: str
    role: Role
    name: str
    created_at: datetime
    revoked_at: datetime | None


@dataclass(frozen=True)
class NewKey(KeyView):
    """A key that was just created. Save `key` now: the server keeps only its hash, so it can't be read again."""

    key: str = field(repr=False)


class BaseKeys(SubClient):
    """What `Keys` and `AsyncKeys` share."""

    @operation
    def create(self, role: str, *, name: str = "", app: str | None = None) -> CallSequence[NewKey]:
        """Create a key with the role viewer, worker, operator or admin.

        Once any key exists, every call needs a key.

        The key is for this client's application. Only the server's very first key may be for another `app`.
        """
        if str(role).upper() not in Role.__members__:
            raise InvalidRequest(f"role must be viewer, worker, operator or admin, not {role!r}")
        validation.check_text(name, "name")
        validation.check_text(app or "", "app")

        request = wire.CreateKeyRequest(
            role=f"ROLE_{role.upper()}", name=name, app=app, key=new_key(), request_id=request_id()
        )
        return NewKey(**vars(key_view((yield Call("CreateKey", request)).view)), key=request.key)

    @operation
    def list(self) -> CallSequence[builtins.list[KeyView]]:
        """Return the application's keys, oldest first, including revoked keys."""
        return [key_view(each) for each in (yield from pages("ListKeys", wire.ListKeysRequest(), "keys"))]

    @operation
    def revoke(self, id: str) -> CallSequence[None]:
        """Revoke a key permanently. When this returns, no server accepts the key."""
        validation.check_text(id, "id")
        yield Call("RevokeKey", wire.RevokeKeyRequest(id=id, request_id=request_id()))


class Keys(BaseKeys, BlockingDriver):
    """A client's API keys."""


class AsyncKeys(BaseKeys, AsyncDriver):
    """`Keys` whose methods are awaited."""


def key_view(view: wire.KeyView) -> KeyView:
    revoked_at = view.revoked_at.ToDatetime(UTC) if view.HasField("revoked_at") else None
    role = member_of(Role, wire.Role, view.role)
    return KeyView(view.id, view.app, role, view.name, view.created_at.ToDatetime(UTC), revoked_at)

"""The commands that create and revoke API keys."""

from perdure._shared.enums import Role
from perdure._shared.errors import Conflict, Forbidden
from perdure.v1 import key_service_pb2 as wire
from perdure_server.core import api_keys
from perdure_server.engine.commands.base import Mutation
from perdure_server.engine.transaction import Transaction
from perdure_server.store.queries import keys as stored


class CreateKey(Mutation[wire.CreateKeyResponse]):
    """Creates an API key. The reply is stored as a receipt, so it must not contain the key's secret text."""

    reply_type = wire.CreateKeyResponse

    def __init__(self, app: str, request: wire.CreateKeyRequest, text: str) -> None:
        super().__init__(app, request)
        self._text = text

    def apply(self, txn: Transaction) -> wire.CreateKeyResponse:
        request = self.request
        is_first = not stored.exist(txn.connection)
        if request.app not in ("", self.app) and not is_first:
            raise Forbidden("a key can make keys only for its own application; use `perdure key create --db`")

        role = wire.Role.Name(request.role) if request.role in wire.Role.values() else ""
        key = api_keys.make(
            self._text, request.app or self.app, role.removeprefix("ROLE_"), request.name, txn.ctx.now
        )
        if is_first and key.role != Role.ADMIN:
            raise Conflict("the first key must be an admin's, or nobody could make another")

        stored.add(txn.connection, key)
        return self.reply_type(view=api_keys.view(key))


class RevokeKey(Mutation[wire.RevokeKeyResponse]):
    reply_type = wire.RevokeKeyResponse

    def apply(self, txn: Transaction) -> None:
        stored.revoke(txn.connection, self.request.id, self.app, txn.ctx.now)

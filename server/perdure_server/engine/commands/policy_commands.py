"""What administrators ask of policies and keys."""

from perdure._shared import limits, validation
from perdure._shared.enums import Role
from perdure._shared.errors import Conflict, Forbidden, NotFound
from perdure.v1 import key_service_pb2 as key_wire
from perdure.v1 import policy_service_pb2 as wire
from perdure_server.core import api_keys
from perdure_server.core.policies import rules
from perdure_server.engine.commands.base import Mutation
from perdure_server.engine.transaction import Transaction
from perdure_server.store.queries import keys as stored_keys
from perdure_server.store.queries import policies as stored


class Put(Mutation[wire.PutPolicyResponse]):
    reply_type = wire.PutPolicyResponse

    def apply(self, txn: Transaction) -> None:
        policy = self.request.policy
        rules.check(policy)
        names = {policy.name, *(name for _, name, _ in stored.load(txn.connection, self.app))}
        validation.check_count(len(names), limits.POLICIES, "policies")

        stored.put(txn.connection, self.app, policy.name, policy.SerializeToString())
        txn.has_changed_policies = True


class Delete(Mutation[wire.DeletePolicyResponse]):
    reply_type = wire.DeletePolicyResponse

    def apply(self, txn: Transaction) -> None:
        validation.check_name(self.request.name, "name")
        if not stored.delete(txn.connection, self.app, self.request.name):
            raise NotFound(f"there is no policy {self.request.name!r}")
        txn.has_changed_policies = True


class CreateKey(Mutation[key_wire.CreateKeyResponse]):
    """Its reply is stored, so the key itself is not in it."""

    reply_type = key_wire.CreateKeyResponse

    def __init__(self, app: str, request: key_wire.CreateKeyRequest, text: str) -> None:
        super().__init__(app, request)
        self._text = text

    def apply(self, txn: Transaction) -> key_wire.CreateKeyResponse:
        request = self.request
        is_first = not stored_keys.exist(txn.connection)
        if request.app not in ("", self.app) and not is_first:
            raise Forbidden("a key can make keys only for its own application; use `perdure key create --db`")

        role = key_wire.Role.Name(request.role) if request.role in key_wire.Role.values() else ""
        key = api_keys.make(
            self._text, request.app or self.app, role.removeprefix("ROLE_"), request.name, txn.ctx.now
        )
        if is_first and key.role != Role.ADMIN:
            raise Conflict("the first key must be an admin's, or nobody could make another")

        stored_keys.add(txn.connection, key)
        return self.reply_type(view=api_keys.view(key))


class RevokeKey(Mutation[key_wire.RevokeKeyResponse]):
    reply_type = key_wire.RevokeKeyResponse

    def apply(self, txn: Transaction) -> None:
        stored_keys.revoke(txn.connection, self.request.id, self.app, txn.ctx.now)

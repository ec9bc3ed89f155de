"""The commands that store and delete policies."""

from perdure._shared import limits, validation
from perdure._shared.errors import NotFound
from perdure.v1 import policy_service_pb2 as wire
from perdure_server.core.policies import rules
from perdure_server.engine.commands.base import Mutation
from perdure_server.engine.transaction import Transaction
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

"""The commands that store and delete policies."""

from perdure._shared import limits, validation
from perdure._shared.errors import NotFound
from perdure.v1 import policy_service_pb2 as wire
from perdure_server.core.policies import rules
from perdure_server.engine.commands.base import Mutation, Reply
from perdure_server.engine.transaction import Transaction
from perdure_server.store.queries import policies as stored


class PolicyChange(Mutation[Reply]):
    """Changes a policy's row. The caller then runs `policy_changes.script`, with this command's `decided_at`."""

    decided_at: float

    def decide(self, txn: Transaction) -> None:
        self.decided_at = txn.ctx.now
        super().decide(txn)

    def record(self, txn: Transaction, name: str) -> None:
        stored.record_change(txn.connection, self.app, name, self.decided_at)
        txn.has_changed_policies = True


class Put(PolicyChange[wire.PutPolicyResponse]):
    reply_type = wire.PutPolicyResponse

    def apply(self, txn: Transaction) -> None:
        policy = self.request.policy
        rules.check(policy)
        names = {policy.name, *(name for _, name, _ in stored.load(txn.connection, self.app))}
        validation.check_count(len(names), limits.POLICIES, "policies")

        stored.put(txn.connection, self.app, policy.name, policy.SerializeToString())
        self.record(txn, policy.name)


class Delete(PolicyChange[wire.DeletePolicyResponse]):
    reply_type = wire.DeletePolicyResponse

    def apply(self, txn: Transaction) -> None:
        validation.check_name(self.request.name, "name")
        if not stored.delete(txn.connection, self.app, self.request.name):
            raise NotFound(f"there is no policy {self.request.name!r}")
        self.record(txn, self.request.name)

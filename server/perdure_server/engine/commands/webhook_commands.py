"""The commands that store and delete webhooks, start the run of a delivery, and list a delivery."""

from perdure._shared import limits, step_identity, validation
from perdure._shared.enums import DeliveryOutcome
from perdure._shared.errors import NotFound
from perdure._shared.truncation import quoted
from perdure.v1 import pipeline_pb2, run_service_pb2
from perdure.v1 import web_service_pb2 as wire
from perdure_server.engine.commands.base import Acknowledged, Mutation
from perdure_server.engine.commands.run_commands import Start
from perdure_server.engine.coordination.store import Store
from perdure_server.engine.transaction import Transaction
from perdure_server.store.queries import webhooks as stored


class Put(Mutation[wire.PutWebhookResponse]):
    """Stores a webhook that has been checked."""

    reply_type = wire.PutWebhookResponse

    def apply(self, txn: Transaction) -> None:
        webhook = self.request.webhook
        names = {webhook.name, *stored.names(txn.connection, self.app)}
        validation.check_count(len(names), limits.WEBHOOKS, "webhooks")
        stored.put(txn.connection, self.app, webhook)


class Delete(Mutation[wire.DeleteWebhookResponse]):
    reply_type = wire.DeleteWebhookResponse

    def apply(self, txn: Transaction) -> None:
        validation.check_name(name := self.request.name, "name")
        if name not in stored.names(txn.connection, self.app):
            raise NotFound(f"there is no webhook {quoted(name)}")
        stored.delete(txn.connection, self.app, name)


class Deliver(Start):
    """A start that is made once for each delivery's id, even if the provider's repeat has another body.

    The id is remembered in two ways: by a receipt, which outlasts a deleted run, and by the run's idempotency key,
    which outlasts the receipt.
    """

    is_duplicate = False

    def __init__(self, app: str, webhook: str, delivery_id: str, pipeline: pipeline_pb2.Pipeline) -> None:
        key = f"webhook {step_identity.digest(repr((webhook, delivery_id)))}"
        super().__init__(
            app, run_service_pb2.StartRunRequest(pipeline=pipeline, idempotency_key=key, request_id=key)
        )
        self._digest = "a delivery"
        self._start = self._start._replace(webhook=webhook)

    def decide(self, txn: Transaction) -> None:
        self.is_duplicate = True
        super().decide(txn)

    def apply(self, txn: Transaction) -> run_service_pb2.StartRunResponse:
        if earlier := Store(txn).earlier_start(self.app, self.idempotency_key):
            return self.reply_type(run_id=earlier.run_id, existed=True)
        self.is_duplicate = False
        return super().apply(txn)


class ListDelivery(Acknowledged):
    def __init__(self, app: str, webhook: str, delivery: wire.Delivery) -> None:
        super().__init__(app)
        self._webhook, self._delivery = webhook, delivery

    def decide(self, txn: Transaction) -> None:
        if stored.find(txn.connection, self.app, self._webhook) is not None:
            self._delivery.time.FromMicroseconds(round(txn.ctx.now * 1e6))
            stored.add_delivery(
                txn.connection, self.app, self._webhook, txn.ctx.ids.make(txn.ctx.now), self._delivery
            )
            outcome = wire.DeliveryOutcome.Name(self._delivery.outcome).removeprefix("DELIVERY_OUTCOME_")
            txn.ctx.changes.deliveries.append((self.app, self._webhook, DeliveryOutcome(outcome)))

"""An order that is paid by a Stripe webhook, with no web service. In this folder:

    perdure dev stripe_order:app
    STRIPE_WEBHOOK_SECRET=whsec_... python stripe_order.py order-42 pi_123

The second command opens an order for the PaymentIntent pi_123, and prints the address to which Stripe should send
its `payment_intent.succeeded` events. To try it on your own machine:

    stripe listen --events payment_intent.succeeded --forward-to ADDRESS
"""

import asyncio
import os
import sys
from datetime import timedelta
from typing import Any

from pydantic import BaseModel

from perdure import App, Client, Failure, Run, Webhook, workflow

app = App()

PAY_WITHIN = timedelta(days=1)

# These stand in for a warehouse that ships an order once, and for Stripe, which refunds a payment once.
shipped: set[str] = set()
refunded: set[str] = set()


class Order(BaseModel):
    order_id: str


class Event(BaseModel):
    type: str
    data: dict[str, Any]


@app.handler
def ship(order_id: str) -> None:
    shipped.add(order_id)


@app.handler
def refund(payment_id: str) -> None:
    refunded.add(payment_id)


@app.workflow
async def order(given: Order | Event) -> str:
    """Ship an order once it is paid. If an event comes for no open order, the webhook starts this with the event."""
    if isinstance(given, Event):
        return await settle(given)

    try:
        async with asyncio.timeout(PAY_WITHIN.total_seconds()):
            while not is_payment(await workflow.wait_for_signal("stripe", Event)):
                pass
    except TimeoutError:
        return "expired"
    await ship(given.order_id)
    return "shipped"


def is_payment(event: Event) -> bool:
    return event.type == "payment_intent.succeeded"


async def settle(event: Event) -> str:
    """Let a person decide. The order may have expired, or have been shipped, or the payment may be for no order."""
    if not is_payment(event):
        return "ignored"
    payment_id = event.data["object"]["id"]
    try:
        await workflow.approval("refund?", message=f"No order is open for {payment_id}. Refund it?")
    except Failure as error:
        if error.code != "BUSINESS_REJECTED":
            raise
        return "kept"
    await refund(payment_id)
    return "refunded"


def put_webhook(client: Client, secret: str) -> str:
    webhook = Webhook(
        "payments", verify="stripe", secret=secret, start=order, key="data.object.id", signal="stripe"
    )
    return client.webhooks.put(webhook).url


def open_order(client: Client, order_id: str, payment_id: str) -> Run[str]:
    """Call this before the customer can confirm the PaymentIntent, so that no payment comes before its order."""
    return client.start(order, Order(order_id=order_id), key=payment_id, idempotency_key=order_id)


def main() -> None:
    order_id, payment_id = sys.argv[1:]
    with Client() as client:
        url = put_webhook(client, os.environ["STRIPE_WEBHOOK_SECRET"])
        run = open_order(client, order_id, payment_id)
        print(f"Waiting for Stripe at {url}", flush=True)
        print(f"{order_id}: {run.result()}")


if __name__ == "__main__":
    main()

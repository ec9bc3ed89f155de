"""A checkout saga, on a virtual clock. Run it with `python examples/checkout.py`.

reserve ── payment (a signal) ── charge ── ship

If a step fails, no payment comes or the run is cancelled, the charge and the reservation are undone.
The tests are in test_checkout.py.
"""

import asyncio
from datetime import timedelta

from pydantic import BaseModel

from perdure import App, ErrorCode, Failure, Handler, Retry, workflow
from perdure.testing import Environment

app = App()

TIME_TO_PAY = timedelta(hours=1)
PATIENTLY = Retry(max_retries=5, interval=timedelta(minutes=1))


class Order(BaseModel):
    id: str
    cents: int
    address: str


class Payment(BaseModel):
    card: str


class Charge(BaseModel):
    order: Order
    card: str


class Receipt(BaseModel):
    cents: int
    tracking: str


class Shop:
    """Stands in for a warehouse and a payment provider. Both are keyed by order id, so a repeated call is harmless."""

    def __init__(self) -> None:
        self.reserved: set[str] = set()
        self.charged: dict[str, int] = {}


shop = Shop()


@app.handler(retry=PATIENTLY)
def reserve(order: Order) -> None:
    shop.reserved.add(order.id)


@app.handler(retry=PATIENTLY)
def release(order: Order) -> None:
    shop.reserved.discard(order.id)


@app.handler(retry=PATIENTLY)
def charge(request: Charge) -> int:
    shop.charged[request.order.id] = request.order.cents
    return request.order.cents


@app.handler(retry=PATIENTLY)
def refund(order: Order) -> None:
    shop.charged.pop(order.id, None)


@app.handler(retry=PATIENTLY)
def ship(order: Order) -> str:
    if order.address.startswith("PO Box"):
        raise Failure("the carrier does not deliver to PO boxes", code=ErrorCode.BUSINESS_REJECTED)
    return f"parcel-{order.id}"


@app.workflow
async def checkout(order: Order) -> Receipt:
    # A step that failed or was cancelled may still have taken effect, so its compensation is added before it runs.
    compensations: list[Handler[Order, None]] = []
    try:
        compensations.append(release)
        await reserve(order)

        payment = await workflow.wait_for_signal("payment", Payment, timeout=TIME_TO_PAY)

        compensations.append(refund)
        cents = await charge(Charge(order=order, card=payment.card))

        return Receipt(cents=cents, tracking=await ship(order))
    except (Exception, asyncio.CancelledError):
        for compensate in reversed(compensations):
            await compensate(order)
        raise


def main() -> None:
    with Environment(app) as env:
        addresses = {
            "delivered": "1 High Street",
            "undeliverable": "PO Box 2",
            "unpaid": "3 High Street",
            "cancelled": "4 High Street",
        }
        runs = {
            id: env.client.start(checkout, Order(id=id, cents=4_200, address=address))
            for id, address in addresses.items()
        }

        env.advance(timedelta(minutes=10))
        runs["delivered"].signal("payment", Payment(card="card-1"))
        runs["undeliverable"].signal("payment", Payment(card="card-2"))
        runs["cancelled"].cancel()

        for id, run in runs.items():
            view = run.wait()
            steps = [stage.name for stage in view.stages.values() if not stage.is_workflow]
            print(f"{id}: {view.status} after {', '.join(steps)}")
        print(f"reserved: {sorted(shop.reserved)}, charged: {shop.charged}")


if __name__ == "__main__":
    main()

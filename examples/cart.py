"""A shopping cart as an entity. Run it with `python examples/cart.py`.

Each cart lives by its key. It reserves stock for what is added, and gives the stock back if nobody checks out within a
day. Here the clock is virtual.
"""

from collections import Counter
from datetime import datetime, timedelta

from pydantic import BaseModel

from perdure import App, Context, Failure, RunFailed, workflow
from perdure.testing import Environment

app = App()

ABANDONED_AFTER = timedelta(days=1)
PRICES = {"lamp": 4_900, "bulb": 300}

# These stand in for a warehouse, which makes one reservation for each idempotency key.
stock = Counter(lamp=1, bulb=10)
reservations: dict[str, str] = {}


@app.handler
def reserve(product: str, ctx: Context) -> str:
    if ctx.idempotency_key not in reservations:
        if not stock[product]:
            raise Failure(f"{product} is sold out", code="SOLD_OUT", retryable=False)
        stock[product] -= 1
        reservations[ctx.idempotency_key] = product
    return ctx.idempotency_key


@app.handler
def release(reservation: str) -> None:
    if product := reservations.pop(reservation, None):
        stock[product] += 1


@app.entity(idle_ttl=timedelta(days=30))
class Cart(BaseModel):
    # The product of each reservation.
    items: dict[str, str] = {}
    changed_at: datetime | None = None

    async def add(self, product: str) -> int:
        self.items[await reserve(product)] = product
        self.changed_at = workflow.now()
        await workflow.entity(Cart, workflow.key or "").send(
            Cart.abandon, self.changed_at, delay=ABANDONED_AFTER
        )
        return len(self.items)

    async def check_out(self) -> int:
        cents = sum(PRICES[product] for product in self.items.values())
        self.items = {}
        return cents

    async def abandon(self, unchanged_since: datetime) -> None:
        if self.changed_at == unchanged_since:
            for reservation in self.items:
                await release(reservation)
            self.items = {}


def main() -> None:
    with Environment(app) as env:
        first, second = (env.client.entity(Cart, key) for key in ("cart-1", "cart-2"))
        first.call(Cart.add, "lamp")
        second.call(Cart.add, "bulb")
        try:
            second.call(Cart.add, "lamp")
        except RunFailed as error:
            print(error.message)

        env.advance(timedelta(hours=12))
        second.call(Cart.add, "bulb")
        env.advance(timedelta(hours=13))
        print(f"a day later, the first cart has {len(first.state().items)} items")

        second.call(Cart.add, "lamp")
        print(f"the second cart comes to {second.call(Cart.check_out, id='checkout-1')} cents")


if __name__ == "__main__":
    main()

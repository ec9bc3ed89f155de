"""An order, from validation to shipping. Run it with `python examples/order.py`.

validate ─┬─ reserve ─┬─ pack ── (insure) ── ship
          └─ charge ──┘
"""

import asyncio
import tempfile

from pydantic import BaseModel

import perdure
from perdure import App, Context, ErrorCode, Failure, Pipeline, Retry, Stage

INSURED_FROM_CENTS = 10_000

app = App()


class Order(BaseModel):
    id: str
    items: list[str]
    total_cents: int


class Receipt(BaseModel):
    order_id: str
    payment_id: str
    insured: bool


async def call_another_system() -> None:
    """Stands in for the warehouse, the bank and the carrier."""
    await asyncio.sleep(0.5)


@app.handler
def validate(order: Order) -> None:
    if not order.items:
        raise Failure("An order needs at least one item.", code=ErrorCode.VALIDATION_ERROR)


@app.handler
async def reserve(order: Order, ctx: Context) -> None:
    for item in order.items:
        await call_another_system()
        ctx.log.info("reserved the %s", item)


@app.handler(timeout=30, retry=Retry(max_retries=3, interval=1))
async def charge(order: Order, ctx: Context) -> None:
    # The handler reads the secret in the clear, but logs and views mask it. The idempotency key is the
    # same on every attempt, so a bank that is given it takes the money only once.
    card = ctx.values["card_token"]
    ctx.log.info("charging %d cents to %s with key %s", order.total_cents, card, ctx.idempotency_key)
    await call_another_system()

    if ctx.attempt == 1:
        raise Failure("The bank is busy.", code=ErrorCode.UPSTREAM_ERROR)
    ctx.values["payment_id"] = f"pay-{ctx.idempotency_key}"


@app.handler
async def pack(order: Order, ctx: Context) -> None:
    # After a crash, the next attempt goes on from the last progress that was saved.
    packed = ctx.progress or 0
    for item in order.items[packed:]:
        await call_another_system()
        packed += 1
        ctx.save_progress(packed)
        ctx.log.info("packed the %s", item)

    if order.total_cents >= INSURED_FROM_CENTS:
        ctx.append(Stage("insure", insure, order))


@app.handler
async def insure(order: Order, ctx: Context) -> None:
    await call_another_system()
    ctx.values["insured_cents"] = order.total_cents


@app.handler
async def ship(order: Order, ctx: Context) -> Receipt:
    await call_another_system()
    insured = "insured_cents" in ctx.values
    return Receipt(order_id=order.id, payment_id=ctx.values["payment_id"], insured=insured)


def order_pipeline(order: Order, card_token: str) -> Pipeline:
    return (
        Pipeline("order", secrets={"card_token": card_token})
        .stage("validate", validate, order)
        .stage("reserve", reserve, order, depends_on=["validate"])
        .stage("charge", charge, order, depends_on=["validate"])
        .stage("pack", pack, order)  # With no depends_on, a stage waits for all before it.
        .stage("ship", ship, order)
    )


def main() -> None:
    order = Order(id="order-42", items=["kettle", "teapot"], total_cents=12_900)

    with tempfile.TemporaryDirectory() as folder, perdure.embedded(app, f"sqlite:///{folder}/db") as client:
        run = client.start(order_pipeline(order, card_token="tok-example"), idempotency_key=order.id)
        receipt = Receipt.model_validate(run.result(timeout=60))

        for line in run.logs():
            print(f"{line.stage}, attempt {line.attempt}: {line.message}")
        print(repr(receipt))


if __name__ == "__main__":
    main()

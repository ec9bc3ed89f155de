"""A FastAPI service that is its own worker, and turns a payment provider's webhook into a signal.

It needs `pip install fastapi`, and a server such as `perdure dev`. Then, in this folder:

    WEBHOOK_SECRET=example uvicorn web_service:api
"""

import hmac
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Depends, FastAPI, Header, HTTPException, Request
from pydantic import BaseModel, Field
from sqlalchemy import Engine, create_engine, text

from perdure import App, AsyncClient, Conflict, Context, Retry, Worker, workflow

DATABASE_URL = os.environ.get("DATABASE_URL", "sqlite:///shop.db")
WEBHOOK_SECRET = os.environ["WEBHOOK_SECRET"].encode()

Id = Annotated[str, Field(pattern=r"^[\w-]{1,100}$")]


class Invoice(BaseModel):
    id: Id
    cents: int = Field(gt=0)


class Payment(BaseModel):
    event_id: Id
    invoice_id: Id
    cents: int = Field(gt=0)


@asynccontextmanager
async def open_pool() -> AsyncIterator[Engine]:
    pool = create_engine(DATABASE_URL, pool_size=5)
    try:
        with pool.begin() as db:
            db.execute(
                text("CREATE TABLE IF NOT EXISTS payments (key TEXT PRIMARY KEY, invoice TEXT, cents INT)")
            )
        yield pool
    finally:
        pool.dispose()


app = App(lifespan=open_pool)


@app.handler(retry=Retry(max_retries=5), slots=5)
def book(payment: Payment, ctx: Context) -> None:
    """Store the payment. A handler that is not async runs on a thread, so its queries don't hold up web requests."""
    pool: Engine = ctx.state
    with pool.begin() as db:
        db.execute(
            text("INSERT INTO payments VALUES (:key, :invoice, :cents) ON CONFLICT DO NOTHING"),
            {"key": ctx.idempotency_key, "invoice": payment.invoice_id, "cents": payment.cents},
        )


@app.workflow
async def collect(invoice: Invoice) -> int:
    paid = 0
    while paid < invoice.cents:
        payment = await workflow.wait_for_signal("payment", Payment)
        await book(payment)
        paid += payment.cents
    return paid


client = AsyncClient()


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with client, Worker(app):
        yield


api = FastAPI(lifespan=lifespan)


@api.post("/invoices", status_code=202)
async def open_invoice(invoice: Invoice) -> dict[str, str]:
    try:
        run = await client.start(collect, invoice, idempotency_key=f"invoice-{invoice.id}")
    except Conflict:
        raise HTTPException(409, "Another invoice has this id.") from None
    return {"run_id": run.id}


async def check_signature(request: Request, x_signature: Annotated[str, Header()] = "") -> None:
    expected = hmac.new(WEBHOOK_SECRET, await request.body(), "sha256").hexdigest()
    if not hmac.compare_digest(x_signature.encode(), expected.encode()):
        raise HTTPException(401, "The signature is wrong.")


@api.post("/webhooks/payment", dependencies=[Depends(check_signature)])
async def take_payment(payment: Payment) -> dict[str, str]:
    """Pass a payment to its invoice's run.

    A provider resends an event until it is acknowledged, so the signal carries the event's id, and a repeat is
    answered with DUPLICATE.
    """
    run = await client.find_run(f"invoice-{payment.invoice_id}")
    if run is None:
        raise HTTPException(404, "There is no such invoice.")

    try:
        return {"signal": await run.signal("payment", payment, id=payment.event_id)}
    except Conflict:
        raise HTTPException(409, "The invoice is closed.") from None

"""A FastAPI service that is its own worker, and keeps its own database in step with its runs.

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
from sqlalchemy import create_engine
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from perdure import App, Retry, Worker, workflow

WEBHOOK_SECRET = os.environ["WEBHOOK_SECRET"].encode()

Id = Annotated[str, Field(pattern=r"^[\w-]{1,100}$")]


class Invoice(BaseModel):
    id: Id
    cents: int = Field(gt=0)


class Payment(BaseModel):
    event_id: Id
    invoice_id: Id
    cents: int = Field(gt=0)


class Base(DeclarativeBase):
    pass


class InvoiceRow(Base):
    __tablename__ = "invoices"

    id: Mapped[str] = mapped_column(primary_key=True)
    cents: Mapped[int]
    paid: Mapped[int] = mapped_column(default=0)


class EventRow(Base):
    __tablename__ = "events"

    id: Mapped[str] = mapped_column(primary_key=True)


engine = create_engine(os.environ.get("DATABASE_URL", "sqlite:///shop.db"))
app = App()
outbox = app.outbox(engine)


@app.transaction(engine, retry=Retry(max_retries=5), slots=5)
def book(payment: Payment, db: Session) -> int:
    """Add the payment to its invoice. That happens once, even if the service dies just after the commit."""
    invoice = db.get_one(InvoiceRow, payment.invoice_id, with_for_update=True)
    invoice.paid += payment.cents
    return invoice.paid


@app.workflow
async def collect(invoice: Invoice) -> int:
    paid = 0
    while paid < invoice.cents:
        paid = await book(await workflow.wait_for_signal("payment", Payment))
    return paid


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    Base.metadata.create_all(engine)
    async with Worker(app):
        yield
    engine.dispose()


api = FastAPI(lifespan=lifespan)


@api.post("/invoices", status_code=202)
def open_invoice(invoice: Invoice) -> dict[str, str]:
    """Store the invoice and start its run, or do neither. This works while Perdure's server is down, too."""
    key = f"invoice-{invoice.id}"
    with Session(engine) as db:
        try:
            db.add(InvoiceRow(id=invoice.id, cents=invoice.cents))
            outbox.start(db, collect, invoice, idempotency_key=key)
            db.commit()
        except IntegrityError:
            db.rollback()
            if db.get_one(InvoiceRow, invoice.id).cents != invoice.cents:
                raise HTTPException(409, "Another invoice has this id.") from None
    return {"run": key}


async def check_signature(request: Request, x_signature: Annotated[str, Header()] = "") -> None:
    expected = hmac.new(WEBHOOK_SECRET, await request.body(), "sha256").hexdigest()
    if not hmac.compare_digest(x_signature.encode(), expected.encode()):
        raise HTTPException(401, "The signature is wrong.")


@api.post("/webhooks/payment", dependencies=[Depends(check_signature)])
def take_payment(payment: Payment) -> dict[str, str]:
    """Pass a payment to its invoice's run.

    A provider resends an event until it is acknowledged, so the event's id is stored together with the signal. If
    the run ends before the signal reaches it, the payment stays in `outbox.refused()`.
    """
    with Session(engine) as db:
        try:
            db.add(EventRow(id=payment.event_id))
            db.flush()
        except IntegrityError:
            return {"event": "duplicate"}

        invoice = db.get(InvoiceRow, payment.invoice_id)
        if invoice is None:
            raise HTTPException(404, "There is no such invoice.")
        if invoice.paid >= invoice.cents:
            raise HTTPException(409, "The invoice is closed.")
        outbox.signal(db, f"invoice-{invoice.id}", "payment", payment)
        db.commit()
    return {"event": "accepted"}

"""Transfers in the database at BANK_DB, whose worker signals itself at the moment that a transfer names.

As a script, it is a producer that dies with its second transaction open.
"""

import asyncio
import os
import signal
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy import Connection

from perdure import App, Context
from tests.support.shop_database import add, sync_engine

engine = sync_engine(os.environ["BANK_DB"])
app = App()
outbox = app.outbox(engine)


@dataclass
class Transfer:
    number: int
    # "before", "inside" or "after" the transaction, and the name of the signal.
    moment: str = ""
    signal: str = "SIGKILL"


def signal_once(name, signal_name="SIGKILL"):
    with suppress(FileExistsError):
        (Path(os.environ["BANK_FOLDER"]) / name).touch(exist_ok=False)
        os.kill(os.getpid(), signal.Signals[signal_name])


def reach(moment, transfer):
    if transfer.moment == moment:
        signal_once(f"{moment}-{transfer.number}", transfer.signal)


@app.middleware
async def around(ctx: Context, call_next):
    transfer = ctx.get(ctx.stage, Transfer) or Transfer(0)
    reach("before", transfer)
    # Two calls that overlap race for the same marker, as two attempts do.
    outputs = await asyncio.gather(*(call_next() for _ in range(ctx.values.get("calls", 1))))
    assert len(set(outputs)) == 1
    reach("after", transfer)
    return outputs[0]


def move(transfer, db):
    db.execute(sa.text("UPDATE accounts SET cents = cents - 1 WHERE name = 'from'"))
    reach("inside", transfer)
    db.execute(sa.text("UPDATE accounts SET cents = cents + 1 WHERE name = 'to'"))
    return db.scalar(add(transfer.number))


@app.transaction(engine)
def transfer(transfer: Transfer, db: Connection) -> int:
    return move(transfer, db)


isolated = App()
isolated.middleware(around)


@isolated.transaction(engine, process=True, slots=1)
def transfer_in_process(transfer: Transfer, db: Connection) -> int:
    return move(transfer, db)


@sa.event.listens_for(engine, "before_cursor_execute")
def die_before_deleting_relayed_rows(connection, cursor, statement, *_):
    if os.environ.get("BANK_RELAY_DIES") and statement.startswith("DELETE FROM perdure_outbox WHERE perdure"):
        signal_once("relay")


if __name__ == "__main__":
    for name in ("committed", "open"):
        with engine.begin() as db:
            db.execute(add(outbox.start(db, "unserved", idempotency_key=f"dying-{name}")))
            if name == "open":
                signal_once("producer")

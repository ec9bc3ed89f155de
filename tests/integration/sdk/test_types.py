"""Types flow from a handler's signature to its callers, under both mypy and pyright."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
from dataclasses import dataclass
from typing import assert_type

from sqlalchemy import Connection, Engine
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession
from sqlalchemy.orm import Session

from perdure import App, AsyncClient, Client, Context, Debounce, Retry, workflow

app = App()

@dataclass
class Order:
    id: str

@dataclass
class Payment:
    cents: int

@dataclass
class Receipt:
    tracking: str

@app.handler
def reserve(order: Order) -> int:
    return 1

@app.handler(retry=Retry(max_retries=3))
async def ship(order: Order, ctx: Context) -> Receipt:
    return Receipt(order.id)

@app.handler
def ping() -> str:
    return "pong"

@app.workflow(name="deliver")
async def deliver(order: Order) -> Receipt:
    return await ship(order)

@app.workflow
async def checkout(order: Order) -> Receipt:
    assert_type(await reserve(order), int)
    assert_type(await ship(order), Receipt)
    assert_type(await ping(), str)
    assert_type(await deliver(order), Receipt)
    assert_type(await ship.options(retry=Retry(max_retries=9))(order), Receipt)
    assert_type(await workflow.wait_for_signal("payment", Payment), Payment)
    assert_type(await workflow.call("elsewhere", order, returns=Payment), Payment)
    assert_type(await workflow.start(deliver, order), str)
    await workflow.start(ping)
    await workflow.start("elsewhere", 1)

    await reserve("order-1")  # wrong
    await ship(Payment(1))  # wrong
    await deliver(Payment(1))  # wrong
    await reserve(None)  # wrong
    await ship.options(name="again")(Payment(1))  # wrong
    await ship.options(retry=9)(order)  # wrong
    await workflow.start(deliver, Payment(1))  # wrong
    await workflow.start(reserve, "order-1")  # wrong
    return await reserve(order)  # wrong

def blocking(client: Client, order: Order) -> None:
    assert_type(client.start(checkout, order).result(), Receipt)
    assert_type(client.start(reserve, order, idempotency_key="key").result(), int)
    assert_type(client.start(ping).result(), str)
    client.start("elsewhere", 1)

    client.start(checkout, Payment(1))  # wrong
    client.start(reserve, "order-1", idempotency_key="key")  # wrong
    client.start(checkout, None)  # wrong

async def awaiting(client: AsyncClient, order: Order) -> None:
    assert_type(await (await client.start(checkout, order)).result(), Receipt)
    assert_type(await (await client.start(reserve, order, idempotency_key="key")).result(), int)
    assert_type(await (await client.start(ping)).result(), str)
    await client.start("elsewhere", 1)

    await client.start(checkout, Payment(1))  # wrong
    await client.start(reserve, "order-1", idempotency_key="key")  # wrong
    await client.start(checkout, None)  # wrong

@app.entity
@dataclass
class Cart:
    count: int = 0

    async def add(self, order: Order) -> int:
        return 1

    async def close(self) -> Receipt:
        return Receipt("")

@app.entity(name="till")
@dataclass
class Till:
    cents: int = 0

    async def pay(self, payment: Payment) -> None: ...

@app.handler
def batch(orders: list[Order]) -> int:
    return 1

@app.workflow
async def talk(order: Order) -> None:
    assert_type((await workflow.receive("pay", Payment)).payload, Payment)
    assert_type(await workflow.entity(Cart, "c").call(Cart.add, order), int)
    assert_type(await workflow.entity(Cart, "c").send(Cart.close), str)
    assert_type(await workflow.entity(Till, "t").state(), Till)
    assert_type(await workflow.get_run("id").call("ask", 1, returns=Receipt), Receipt)
    assert_type(await workflow.get_run("id").result(returns=Receipt), Receipt)
    await workflow.start(batch, order, key="k", debounce=Debounce(1, keep="all"))

    await workflow.entity(Cart, "c").call(Cart.add, Payment(1))  # wrong
    await workflow.start(deliver, order, key="k", if_open="wait")  # wrong

async def entities(client: Client, awaited: AsyncClient, order: Order) -> None:
    cart = client.entity(Cart, "c")
    assert_type(cart.call(Cart.add, order, id="1", timeout=3), int)
    assert_type(cart.call(Cart.close), Receipt)
    assert_type(cart.send(Cart.add, order, delay=1).result(), int)
    assert_type(cart.state(), Cart)
    assert_type(client.entity("Cart", "c").call("close", returns=Receipt), Receipt)
    assert_type(await awaited.entity(Cart, "c").call(Cart.add, order), int)
    assert_type(await (await awaited.entity(Cart, "c").send(Cart.close)).result(), Receipt)
    assert_type(client.get_run("id").call("ask", 1, returns=int), int)
    assert_type(client.start(batch, order, key="k", debounce=Debounce(1, keep="all")).result(), int)
    if run := client.current_run(checkout, "k"):
        assert_type(run.result(), Receipt)

    cart.call(Cart.add, Payment(1))  # wrong
    cart.call(Cart.add, "order-1")  # wrong
    cart.call(Cart.add)  # wrong
    cart.call(Cart.close, order)  # wrong
    cart.call(Till.pay, Payment(1))  # wrong
    cart.send(Cart.add, Payment(1))  # wrong
    await awaited.entity(Cart, "c").call(Cart.add, Payment(1))  # wrong
    client.start(batch, order, key="k")  # wrong
    client.start(batch, Payment(1), key="k", debounce=Debounce(1, keep="all"))  # wrong

async def transactions(engine: Engine, async_engine: AsyncEngine, db: Session, async_db: AsyncSession) -> None:
    @app.transaction(engine, retry=Retry(max_retries=3))
    def record(order: Order, db: Connection) -> int:
        return 1

    @app.transaction(async_engine)
    async def settle(db: AsyncSession, payment: Payment, ctx: Context) -> Receipt:
        return Receipt("1")

    @app.transaction(engine)
    def close_books(db: Session, ctx: Context) -> str:
        return "closed"

    assert_type(await record(Order("1")), int)
    assert_type(await settle(Payment(1)), Receipt)
    assert_type(await close_books(), str)
    assert_type(app.outbox(engine).start(db, record, Order("1"), key="k"), str)
    assert_type(await app.outbox(async_engine).start(async_db, settle, Payment(1)), str)

    await record(Payment(1))  # wrong
    await settle(Order("1"))  # wrong
    app.transaction(engine, retry=3)  # wrong
    app.outbox(engine).start(db, record, Payment(1))  # wrong
    app.outbox(engine).signal(async_db, "run", "name")  # wrong
"""


def output_of(checker: str, *arguments: object, folder: Path) -> str:
    command = [sys.executable, "-m", checker, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=170)

    assert done.stdout, done.stderr
    return done.stdout


def mypy_errors(program: Path) -> dict[int, str]:
    # The libraries that an agent's types come from take mypy half a minute, and no line here uses them.
    (program.parent / "mypy.ini").write_text("[mypy]\n[mypy-pydantic_ai.*]\nfollow_imports = skip\n")
    output = output_of("mypy", "--strict", "--output=json", program.name, folder=program.parent)
    reports = [json.loads(line) for line in output.splitlines() if line]
    return {
        report["line"]: report["message"]
        for report in reports
        if report["severity"] == "error" and report["file"] == program.name
    }


def pyright_errors(program: Path) -> dict[int, str]:
    # With --outputjson, the launcher does not ask the network for a newer release.
    output = output_of(
        "pyright", "--outputjson", "--pythonpath", sys.executable, program, folder=program.parent
    )
    return {
        report["range"]["start"]["line"] + 1: report["message"]
        for report in json.loads(output)["generalDiagnostics"]
        if report["severity"] == "error"
    }


@pytest.mark.slow
@pytest.mark.parametrize("errors_in", [mypy_errors, pyright_errors], ids=["mypy", "pyright"])
def test_the_wrong_lines_are_errors_and_no_others(errors_in, tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    lines = dict(enumerate(PROGRAM.splitlines(), start=1))

    errors = errors_in(program)

    wrong = {number for number, line in lines.items() if line.endswith("# wrong")}
    assert [lines[number] for number in sorted(wrong - errors.keys())] == []
    assert {lines[number]: errors[number] for number in errors.keys() - wrong} == {}

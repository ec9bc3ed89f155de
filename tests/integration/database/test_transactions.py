"""A transaction handler's writes and its output commit together, once."""

import asyncio
import subprocess
import sys
import threading
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from unittest.mock import Mock
from zoneinfo import ZoneInfo

import pytest
import sqlalchemy as sa
from sqlalchemy import Connection
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession
from sqlalchemy.orm import Session

from lib.processes import wait_until
from perdure import (
    App,
    AwaitApproval,
    Context,
    Failure,
    InvalidRequest,
    Pipeline,
    Poll,
    Retry,
    RunFailed,
    Stage,
    workflow,
)
from perdure.testing import Environment
from tests.support.cluster import outcomes, stage_when
from tests.support.shop_database import Entry, add, async_engine, sync_engine

AGAIN = Retry(max_retries=2, interval=0.01)
NOON = datetime(2030, 1, 2, 12, tzinfo=ZoneInfo("Europe/Paris"))


@dataclass
class Receipt:
    id: int
    at: datetime


def with_connection(text: str, db: Connection, ctx: Context) -> Receipt:
    return receipt(db.scalar(add(text)), ctx)


def with_session(db: Session, text: str, ctx: Context) -> Receipt:
    db.add(entry := Entry(text=text))
    db.commit()
    return receipt(entry.id, ctx)


async def with_async_connection(ctx: Context, text: str, db: AsyncConnection) -> Receipt:
    return receipt(await db.scalar(add(text)), ctx)


async def with_async_session(text: str, ctx: Context, *, db: "AsyncSession") -> Receipt:
    db.add(entry := Entry(text=text))
    await db.commit()
    return receipt(entry.id, ctx)


def receipt(id, ctx):
    if ctx.attempt == 1:
        raise ConnectionError("The first attempt fails after its write.")
    return Receipt(id, NOON)


def error_of(run):
    with pytest.raises(RunFailed) as raised:
        run.result(60)
    return raised.value


@pytest.mark.parametrize("fn", [with_connection, with_session, with_async_connection, with_async_session])
def test_a_failure_rolls_back_and_a_later_attempt_returns_the_stored_output(cluster, shop, lose_reports, fn):
    engine = async_engine(shop.url) if asyncio.iscoroutinefunction(fn) else shop.engine
    record = cluster.app.transaction(engine, name="record", retry=AGAIN)(fn)
    lost = lose_reports(cluster.app)

    run = cluster.start(record, "sale")

    assert [run.result(60)] == lost
    assert run.result().at.tzinfo == NOON.tzinfo
    assert outcomes(run.view().stages["record"]) == ["FAILED", "FAILED", "SUCCEEDED"]
    assert shop.entries() == ["sale"]


def test_a_later_attempt_does_to_the_run_what_the_committed_one_did(cluster, shop, lose_reports):
    lose_reports(cluster.app)

    @cluster.app.transaction(shop.engine, retry=AGAIN)
    def record(db: Connection, ctx: Context) -> AwaitApproval:
        db.execute(add("sale"))
        ctx.values["at"] = NOON
        del ctx.values["draft"]
        ctx.set_secret("token", "hunter2-hunter2")
        ctx.spawn(Stage.sleep("spawned", 0))
        ctx.append(Stage("appended", read))
        return AwaitApproval("Is this right?", timeout=3600)

    @cluster.handler
    def read(ctx: Context) -> list[str]:
        return [str(ctx.get("at", datetime).tzinfo), ctx.values["token"], *ctx.values]

    run = cluster.start(Pipeline("p").stage("record", record), values={"draft": 1})
    waiting = stage_when(run, "record", "WAITING_FOR_APPROVAL")
    run.approve("record")
    view = run.wait(60)

    assert (waiting.approval_message, waiting.deadline is None) == ("Is this right?", False)
    assert list(view.stages) == ["record", "spawned", "appended"]
    assert view.stages["appended"].output == ["Europe/Paris", "[REDACTED]", "at", "token"]
    assert shop.entries() == ["sale"]


def test_an_output_that_cannot_be_reported_rolls_back(cluster, shop):
    @cluster.app.transaction(shop.engine)
    def record(kind: str, db: Connection):
        db.execute(add(kind))
        return "x" * 3_000_000 if kind == "large" else float("nan")

    assert error_of(cluster.start(record, "large")).code == "PAYLOAD_TOO_LARGE"
    assert error_of(cluster.start(record, "odd")).code == "VALIDATION_ERROR"
    assert (shop.entries(), shop.count("perdure_transactions")) == ([], 0)


def test_a_handlers_own_integrity_error_is_its_failure_and_a_savepoint_contains_one(cluster, shop):
    duplicate = sa.insert(Entry).values(id=1, text="one")

    @cluster.app.transaction(shop.engine)
    def record(ending: str, db: Connection) -> None:
        with db.begin_nested():
            db.execute(duplicate)
        if ending == "careless":
            db.execute(duplicate)
        with pytest.raises(sa.exc.IntegrityError), db.begin_nested():
            db.execute(duplicate)

    assert "IntegrityError" in error_of(cluster.start(record, "careless")).message
    assert shop.entries() == []
    cluster.start(record, "careful").result(60)
    assert shop.entries() == ["one"]


def test_a_handler_that_ends_its_transaction_is_refused_and_writes_nothing(cluster, shop):
    @cluster.app.transaction(shop.engine)
    def core(what: str, db: Connection) -> None:
        db.execute(add("before"))
        if what == "hide":
            with pytest.raises(InvalidRequest):
                db.commit()
            db.rollback()
        elif what == "sql":
            db.exec_driver_sql("ROLLBACK")
        else:
            getattr(db, what)()
        db.execute(add("after"))

    @cluster.app.transaction(async_engine(shop.url))
    async def orm(db: AsyncSession) -> None:
        await db.execute(add("before"))
        await db.rollback()
        db.add(Entry(text="after"))
        await db.commit()

    assert "called commit()" in error_of(cluster.start(core, "commit")).message
    for run in [cluster.start(core, what) for what in ("rollback", "hide", "sql")] + [cluster.start(orm)]:
        assert "was rolled back" in error_of(run).message
    assert shop.entries() == []


def test_writes_that_a_handler_commits_with_sql_are_not_made_again(cluster, shop):
    @cluster.app.transaction(shop.engine, retry=AGAIN)
    def record(db: Connection) -> None:
        db.execute(add("sale"))
        db.exec_driver_sql("COMMIT")
        raise ConnectionError

    assert "committed part of its transaction" in error_of(cluster.start(record)).message
    assert shop.entries() == ["sale"]


def test_a_commit_that_the_database_refuses_leaves_no_transaction_open(cluster, shop, last_cleanups):
    engine = sync_engine(shop.url, pool_size=1, max_overflow=0)
    last_cleanups.callback(engine.dispose)
    with engine.begin() as db:
        if engine.name == "sqlite":
            db.exec_driver_sql("PRAGMA foreign_keys = ON")
        db.exec_driver_sql("CREATE TABLE notes (entry INT REFERENCES entries DEFERRABLE INITIALLY DEFERRED)")

    @cluster.app.transaction(engine)
    def note(entry: int, db: Connection) -> None:
        db.execute(sa.insert(Entry).values(id=1, text="one"))
        db.exec_driver_sql(f"INSERT INTO notes VALUES ({entry})")

    assert "IntegrityError" in error_of(cluster.start(note, 99)).message
    cluster.start(note, 1).result(60)
    assert (shop.entries(), shop.count("notes")) == (["one"], 1)


@pytest.mark.parametrize("how", ["engine", "option", "driver", "async"])
def test_autocommit_is_refused_before_any_write(cluster, shop, last_cleanups, how):
    in_driver = {"isolation_level": None} if shop.engine.name == "sqlite" else {"autocommit": True}
    engine = {
        "engine": lambda: sync_engine(shop.url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool),
        "option": lambda: shop.engine.execution_options(isolation_level="AUTOCOMMIT"),
        "driver": lambda: sync_engine(shop.url, connect_args=in_driver, poolclass=sa.NullPool),
        "async": lambda: async_engine(shop.url, isolation_level="AUTOCOMMIT"),
    }[how]()
    record = cluster.app.transaction(engine)(with_async_connection if how == "async" else with_connection)

    assert "autocommit mode" in error_of(cluster.start(record, "sale")).message
    assert (shop.entries(), shop.count("perdure_transactions")) == ([], 0)


def test_a_serializable_engine_works_when_attempts_compete(cluster, shop, last_cleanups):
    is_sqlite = shop.engine.name == "sqlite"
    engine = sync_engine(shop.url, **({} if is_sqlite else {"isolation_level": "SERIALIZABLE"}))
    last_cleanups.callback(engine.dispose)
    if is_sqlite:
        sa.event.listen(engine, "connect", lambda driver, _: setattr(driver, "isolation_level", None))
        sa.event.listen(engine, "begin", lambda db: db.exec_driver_sql("BEGIN"))

    @cluster.app.transaction(engine, retry=Retry(max_retries=20, interval=0.01))
    def record(number: int, db: Connection) -> None:
        db.execute(add(number))

    for run in [cluster.start(record, number) for number in range(10)]:
        run.result(60)
    assert sorted(shop.entries()) == list("0123456789")


def test_a_plain_handler_that_timed_out_or_was_cancelled_does_not_commit(cluster, shop):
    began, ended = threading.Event(), threading.Event()

    @cluster.app.middleware
    def note_end(ctx, call_next):
        try:
            return call_next()
        finally:
            ended.set()

    @cluster.app.transaction(shop.engine)
    def record(db: Connection, ctx: Context) -> None:
        db.execute(add("late"))
        began.set()
        ctx.cancellation.wait(60)

    run = cluster.start(record)
    assert began.wait(60)
    run.cancel()
    assert ended.wait(60)
    assert error_of(cluster.start(Pipeline("p").stage("record", record, timeout=0.1))).code == "TIMEOUT"
    wait_until(lambda: shop.engine.pool.checkedout() == 0, "the handler to end")
    assert shop.entries() == []


def test_an_async_handler_that_timed_out_is_rolled_back_and_retried(cluster, shop):
    @cluster.app.transaction(async_engine(shop.url), timeout=0.5, retry=Retry(max_retries=9, interval=0.01))
    async def record(db: AsyncSession, ctx: Context) -> None:
        await db.execute(add("sale"))
        if ctx.attempt == 1:
            await asyncio.Event().wait()

    cluster.start(record).result(60)
    assert shop.entries() == ["sale"]


def test_a_rerun_writes_again_only_if_the_stage_had_completed(cluster, shop, lose_reports):
    lose_reports(cluster.app)

    @cluster.app.transaction(shop.engine)
    def record(db: Connection) -> int:
        return db.scalar(add("sale"))

    run = cluster.start(record)
    assert run.wait(60).status == "FAILED"
    run.rerun()
    assert (run.result(60), shop.entries()) == (1, ["sale"])
    run.rerun("record")
    assert (run.result(60), shop.entries()) == (2, ["sale", "sale"])


@pytest.mark.parametrize(("second", "written"), [("a", ["a"]), ("b", ["a", "b"])])
def test_a_rerun_that_gives_a_step_another_input_is_another_transaction(cluster, shop, second, written):
    texts, keys = iter(["a", second]), []

    @cluster.app.middleware
    def lose_first_report(ctx, call_next):
        output = call_next()
        if ctx.handler == "record":
            keys.append(ctx.idempotency_key)
            if len(keys) == 1:
                raise Failure("The report was lost.")
        return output

    @cluster.handler
    def choose() -> str:
        return next(texts)

    @cluster.app.transaction(shop.engine)
    def record(text: str, db: Connection) -> str:
        db.execute(add(text))
        return text

    @cluster.app.workflow
    async def sell() -> str:
        return await record(await choose())

    run = cluster.start(sell)
    assert run.wait(60).status == "FAILED"
    run.rerun("sell")

    assert (run.result(60), shop.entries()) == (second, written)
    assert keys[0] == keys[1]


def test_each_step_of_a_workflow_or_an_entity_is_its_own_transaction(cluster, shop):
    @cluster.app.transaction(shop.engine)
    def record(text: str, db: Connection) -> int:
        return db.scalar(add(text))

    @cluster.app.workflow
    async def repeat(left: int) -> None:
        await record("round")
        await record("round")
        if left:
            workflow.continue_as_new(left - 1)

    @cluster.app.entity
    @dataclass
    class Till:
        last: int = 0

        async def ring(self) -> int:
            self.last = await record("ring")
            return self.last

    cluster.start(repeat, 1).result(60)
    assert [cluster.client.entity(Till, "t").call(Till.ring) for _ in range(2)] == [5, 6]
    assert shop.entries() == ["round"] * 4 + ["ring"] * 2


def test_a_workflow_that_starts_afresh_after_compensating_writes_again(cluster, shop):
    @cluster.app.transaction(shop.engine)
    def record(text: str, db: Connection) -> None:
        db.execute(add(text))

    @cluster.handler
    def ship() -> None:
        if len(shop.entries()) == 1:
            raise Failure("There is no van.")

    @cluster.app.workflow(retry=AGAIN)
    async def sell() -> None:
        await record("debit")
        try:
            await ship()
        except Failure:
            await record("refund")
            raise

    cluster.start(sell).result(60)
    assert shop.entries() == ["debit", "refund", "debit"]


def test_each_fetch_of_a_poll_is_one_transaction(shop, lose_reports):
    app = App()
    lose_reports(app)

    @app.transaction(shop.engine, poll=Poll(equals=3), retry=AGAIN)
    def count(db: Connection) -> int:
        return db.scalar(add("fetch"))

    with Environment(app) as env:
        run = env.client.start(count)
        assert (run.result(60), run.view().stages["count"].poll_count) == (3, 3)
    assert shop.entries() == ["fetch"] * 3


def test_an_override_is_a_transaction_only_if_it_takes_a_connection(shop):
    app, mock = App(), Mock(return_value=Receipt(7, NOON))
    for name in ("mocked", "replaced"):
        app.transaction(shop.engine, name=name)(partial(with_connection))

    def replacement(text: str, session: Session) -> None:
        session.add(Entry(text=f"not {text}"))

    with Environment(app, overrides={"mocked": mock, "replaced": replacement}) as env:
        assert env.client.start("mocked", "sale").result(60)["id"] == 7
        env.client.start("replaced", "sale").result(60)
    assert (mock.call_args.args, shop.entries()) == (("sale",), ["not sale"])


def test_mistakes_in_a_definition_are_explained(tmp_path):
    app, url = App(), f"sqlite:///{tmp_path}/shop.db"
    engine = sync_engine(url)

    with pytest.raises(TypeError, match="needs an engine"):
        app.transaction(with_connection)
    with pytest.raises(TypeError, match="must be a SQLAlchemy Engine"):
        app.transaction(url)(with_connection)
    with pytest.raises(TypeError, match="annotated as SQLAlchemy's Connection or Session"):
        app.transaction(engine)(lambda text, db: None)
    with pytest.raises(TypeError, match="must be a plain def"):
        app.transaction(engine)(with_async_session)
    with pytest.raises(TypeError, match="must be an async def"):
        app.transaction(async_engine(url))(with_session)
    with pytest.raises(InvalidRequest, match="SQLite in memory"):
        app.transaction(sync_engine("sqlite://"))(with_session)
    with pytest.raises(InvalidRequest, match="keep"):
        app.transaction(engine, keep=0)(with_session)
    assert app.handlers == {}


def test_importing_perdure_does_not_import_sqlalchemy():
    program = "import sys, perdure; sys.exit('sqlalchemy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_a_later_attempt_keeps_an_approvals_timeout_of_zero(cluster, shop, lose_reports):
    lose_reports(cluster.app)

    @cluster.app.transaction(shop.engine, retry=Retry(max_retries=1, interval=0.01))
    def record(db: Connection) -> AwaitApproval:
        return AwaitApproval(timeout=0)

    assert error_of(cluster.start(record)).code == "TIMEOUT"

"""The outbox starts a run if and only if the caller's transaction commits."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import sqlalchemy as sa
from sqlalchemy import Connection
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

import perdure
from lib.processes import wait_until
from perdure import (
    App,
    Blob,
    Conflict,
    Context,
    InvalidRequest,
    NotFound,
    Pipeline,
    Retry,
    embedded,
    workflow,
)
from perdure.testing import Environment
from tests.support.cluster import execute
from tests.support.shop_database import Entry, add, async_engine, sync_engine


@dataclass
class Order:
    id: int


def with_workflows(app):
    @app.handler
    def fulfil(order: Order, ctx: Context) -> list:
        return [order.id, ctx.values.get("token")]

    @app.workflow
    async def gather(count: int) -> list:
        return [await workflow.wait_for_signal("item", timeout=60) for _ in range(count)]

    return fulfil, gather


def found(client, key):
    return wait_until(lambda: client.find_run(key), f"the run {key}")


def drained(shop, left=0):
    wait_until(lambda: shop.count("perdure_outbox") == left, "the rows to be relayed")


@pytest.mark.parametrize("opened", [sa.Engine.connect, Session], ids=["connection", "session"])
def test_only_a_committed_transaction_starts_a_run(cluster, shop, opened):
    outbox, (fulfil, _) = cluster.app.outbox(shop.engine), with_workflows(cluster.app)

    with opened(shop.engine) as db:
        db.execute(add("dropped"))
        dropped = outbox.start(db, fulfil, Order(1))
        db.rollback()
        kept = outbox.start(db, fulfil, Order(2), secrets={"token": "hunter2"}, labels={"a": "b"})
        with db.begin_nested() as savepoint:
            undone = outbox.start(db, fulfil, Order(3))
            savepoint.rollback()
        db.commit()
    cluster.serve()

    run = found(cluster.client, kept)
    assert run.result(60) == [2, "hunter2"]
    assert (run.view().labels, run.view().values) == ({"a": "b"}, {"token": "[REDACTED]"})
    drained(shop)
    assert (cluster.client.find_run(dropped), cluster.client.find_run(undone)) == (None, None)
    assert shop.entries() == []


async def test_an_async_engine_has_an_async_outbox(shop):
    app, engine = App(), async_engine(shop.url, poolclass=sa.AsyncAdaptedQueuePool)
    outbox, (_, gather) = app.outbox(engine), with_workflows(app)

    async with engine.begin() as db:
        key = await outbox.start(db, gather, 1)
    async with AsyncSession(engine) as session:
        await outbox.signal(session, key, "item", "rolled back")
        await session.rollback()
        await outbox.signal(session, key, "item", "committed")
        await outbox.signal(session, "nobody", "item")
        await session.commit()

    async with Environment(app) as env:
        await env.advance()
        assert await (await env.client.find_run(key)).result(60) == ["committed"]
        [row] = await outbox.refused()
        await outbox.retry(row.id)
        await env.advance()
        await outbox.discard(row.id)
    await engine.dispose()
    assert shop.count("perdure_outbox") == 0


def test_rows_keep_their_order_among_several_relays(cluster, shop):
    outbox, (_, gather) = cluster.app.outbox(shop.engine), with_workflows(cluster.app)
    for _ in range(3):
        cluster.serve()

    with shop.engine.begin() as db:
        key = outbox.start(db, gather, 30, key="basket")
    for number in range(0, 30, 3):
        with shop.engine.begin() as db:
            outbox.signal(db, key, "item", number)
            outbox.start(db, gather, 30, key="basket", signal=("item", number + 1))
            outbox.start(db, gather, 30, key="basket", signal=("item", number + 2))

    assert found(cluster.client, key).result(60) == list(range(30))


def test_a_row_that_is_sent_again_takes_effect_once(cluster, shop):
    outbox, (_, gather) = cluster.app.outbox(shop.engine), with_workflows(cluster.app)
    with shop.engine.begin() as db:
        key = outbox.start(db, gather, 3, key="again", signal=("item", 1))
        outbox.signal(db, key, "item", 2)
        db.exec_driver_sql("CREATE TABLE copied AS SELECT * FROM perdure_outbox")
    cluster.serve()
    drained(shop)

    # These are the rows that a relay leaves if it dies after the server's answer.
    execute(shop.url, "INSERT INTO perdure_outbox SELECT * FROM copied")
    run = found(cluster.client, key)
    with shop.engine.begin() as db:
        outbox.signal(db, run.id, "item", 3)
    assert (run.result(60), outbox.refused()) == ([1, 2, 3], [])


def test_a_refused_row_is_kept_and_reported_and_blocks_no_other(cluster, shop, caplog):
    outbox, (fulfil, gather) = cluster.app.outbox(shop.engine), with_workflows(cluster.app)
    holder = cluster.start(gather, 1, key="taken")
    with shop.engine.begin() as db:
        refused = outbox.start(db, gather, 1, key="taken")
        outbox.signal(db, refused, "item", "kept")
        outbox.start(db, Pipeline("p").stage("a", fulfil, depends_on=["missing"]))
        later = outbox.start(db, fulfil, Order(1))

    assert found(cluster.client, later).result(60) == [1, None]
    wait_until(lambda: caplog.text.count("the server refused row") == 3, "the refusals to be logged")
    start, signal, invalid = outbox.refused()
    assert [(row.kind, row.name, row.run) for row in (start, signal)] == [
        ("start", "gather", refused),
        ("signal", "item", refused),
    ]
    assert [type(row.error) for row in (start, signal, invalid)] == [Conflict, NotFound, InvalidRequest]
    assert [row.id for row in outbox.refused(after=start.id, limit=1)] == [signal.id]

    holder.signal("item")
    holder.wait(60)
    outbox.discard(invalid.id)
    with pytest.raises(NotFound):
        outbox.discard(start.id, invalid.id)
    outbox.retry(signal.id, start.id)
    assert found(cluster.client, refused).result(60) == ["kept"]
    drained(shop)


def test_a_mistake_raises_at_the_call_and_leaves_the_transaction_usable(shop, tmp_path):
    app = App()
    outbox, (fulfil, _) = app.outbox(shop.engine), with_workflows(app)

    with shop.engine.begin() as db:
        for mistake in [
            lambda: outbox.start(db, fulfil, {"id": "one"}),
            lambda: outbox.start(db, fulfil),
            lambda: outbox.start(db, "elsewhere", "x" * 3_000_000),
            lambda: outbox.start(db, fulfil, Order(1), if_open="queue"),
            lambda: outbox.start(db, fulfil, Order(1), delay=-1),
            lambda: outbox.start(db, Pipeline("empty")),
            lambda: outbox.signal(db, "", "item"),
            lambda: outbox.signal(db, "run", "item", float("nan")),
        ]:
            with pytest.raises(InvalidRequest):
                mistake()
        with pytest.raises(TypeError, match="unexpected keyword"):
            outbox.start(db, fulfil, Order(1), dealy=1)
        with pytest.raises(TypeError, match="must be a Connection or a Session"):
            outbox.start(shop.engine, fulfil, Order(1))
        db.execute(add("sale"))

    autocommit = shop.engine.execution_options(isolation_level="AUTOCOMMIT")
    for engine, why in (
        (autocommit, "autocommit"),
        (sync_engine(f"sqlite:///{tmp_path}/other.db"), "not connected"),
    ):
        with engine.begin() as db, pytest.raises(InvalidRequest, match=why):
            outbox.start(db, fulfil, Order(1))
    assert (shop.entries(), shop.count("perdure_outbox")) == (["sale"], 0)


def test_the_first_producers_create_the_table_even_with_a_full_pool(shop):
    engine = sync_engine(shop.url, pool_size=4, max_overflow=0)
    outbox = App().outbox(engine)

    def produce(session):
        with session:
            outbox.start(session, "elsewhere")
            session.commit()

    sessions = [Session(binds={Entry: engine}) for _ in range(4)]
    for each in sessions:
        each.connection({"bind": engine})
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(produce, sessions))
    engine.dispose()
    assert shop.count("perdure_outbox") == 4


def test_a_transaction_handler_writes_to_the_outbox_once_and_virtual_time_waits(shop, lose_reports):
    app = App()
    outbox, (_, gather) = app.outbox(shop.engine), with_workflows(app)
    lose_reports(app)

    @app.transaction(shop.engine, retry=Retry(interval=1))
    def notify(run_id: str, db: Connection) -> None:
        outbox.signal(db, run_id, "item", "sold")

    with Environment(app) as env:
        run = env.client.start(gather, 2)
        env.client.start(notify, run.id).result(60)
        with shop.engine.begin() as db:
            outbox.signal(db, run.id, "item", "last")
        assert run.result(60) == ["sold", "last"]


def test_a_database_that_cannot_be_reached_only_delays(tmp_path, caplog):
    app, folder = App(), tmp_path / "later"
    engine = sync_engine(f"sqlite:///{folder}/shop.db")
    outbox, (fulfil, _) = app.outbox(engine), with_workflows(app)

    with perdure.embedded(app, f"sqlite:///{tmp_path}/perdure.db") as client:
        wait_until(lambda: "cannot relay the outbox 'default'" in caplog.text, "a warning")
        folder.mkdir()
        with engine.begin() as db:
            key = outbox.start(db, fulfil, Order(1))
        assert found(client, key).result(60) == [1, None]

        with pytest.warns(RuntimeWarning, match="will not relay it"):
            app.outbox(engine, name="late")


@pytest.mark.slow
def test_two_applications_never_take_each_others_rows(shop, tmp_path, caplog):
    ours, theirs = App(), App()
    outbox, (fulfil, _) = ours.outbox(shop.engine), with_workflows(ours)
    theirs.outbox(shop.engine)
    with_workflows(theirs)

    with embedded(ours, f"sqlite:///{tmp_path}/ours.db") as client:
        with embedded(theirs, f"sqlite:///{tmp_path}/theirs.db") as other:
            wait_until(lambda: caplog.text.count("another application or server relay it too"))
            with shop.engine.begin() as db:
                key = outbox.start(db, fulfil, Order(1))
            assert other.runs() == []
        assert found(client, key).result(60) == [1, None]


def test_a_row_may_refer_to_a_stored_blob_and_a_transaction_may_return_one(shop, lose_reports):
    app = App()
    outbox, _ = app.outbox(shop.engine), lose_reports(app)

    @app.transaction(shop.engine, retry=Retry(1))
    def record(scan: Blob, db: Connection) -> Blob:
        db.execute(add(scan.read().decode()))
        return Blob.of(b"receipt")

    with Environment(app) as env:
        with shop.engine.begin() as db:
            with pytest.raises(InvalidRequest, match=r"client\.blobs\.put"):
                outbox.start(db, record, Blob.of(b"scan"))
            key = outbox.start(db, record, env.client.blobs.put(Blob.of(b"scan")))
        assert found(env.client, key).result().read() == b"receipt"
    assert shop.entries() == ["scan"]

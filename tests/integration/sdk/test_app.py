import asyncio
import contextvars
import functools
import threading
from contextlib import asynccontextmanager
from dataclasses import dataclass

import pytest

from lib.processes import wait_until
from perdure import App, AsyncClient, Context, Failure, InvalidRequest, Pipeline, Retry, Stage, Worker
from tests.support.cluster import stage_when


@dataclass
class Point:
    x: int


def passes_through(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


def test_input_and_context_are_each_optional_in_sync_and_async_handlers(cluster):
    @cluster.handler
    def neither():
        return threading.current_thread().name

    @cluster.handler
    async def context_only(context: Context):
        return context.stage

    @cluster.handler
    def context_first(ctx, point: "Point") -> Point:
        return Point(point.x + ctx.attempt)

    @cluster.handler
    @passes_through
    async def decorated(point: Point, *, ctx: Context) -> int:
        return point.x

    @cluster.handler
    def defaulted(n: int = 5):
        return n

    assert cluster.start(neither, "ignored").result(10) == "perdure-handler"
    assert cluster.start(context_only).result(10) == "context_only"
    assert cluster.start(context_first, Point(1)).result(10) == Point(2)
    assert cluster.start("context_first", {"x": 1}).result(10) == {"x": 2}
    assert cluster.start(decorated, Point(3)).result(10) == 3
    assert [cluster.start(defaulted, n).result(10) for n in (None, 0)] == [5, 0]
    assert defaulted.fn(7) == 7


def test_mistakes_in_a_handlers_definition_are_refused_at_once():
    app, other = App(), App()
    app.handler(name="twice")(lambda: None)
    other.handler(name="twice")(lambda: None)

    with pytest.raises(InvalidRequest, match="already a handler named 'twice'"):
        app.handler(name="twice")(lambda: None)
    with pytest.raises(InvalidRequest, match="already a handler named 'twice'"):
        app.include(other)
    with pytest.raises(TypeError, match="too many parameters"):
        app.handler(lambda a, b: None)
    with pytest.raises(TypeError, match=r"write @app.handler\(name='x'\)"):
        app.handler("x")
    with pytest.raises(InvalidRequest, match="stage 'a': handler is a plain function"):
        Stage("a", print)


async def test_lifespans_are_entered_once_and_give_their_state(cluster):
    history = []

    def lifespan_of(name):
        @asynccontextmanager
        async def lifespan():
            history.append(f"open {name}")
            yield name
            history.append(f"close {name}")

        return lifespan

    app, own, inheriting = App(lifespan=lifespan_of("main")), App(lifespan=lifespan_of("own")()), App()
    for name, each in {"a": app, "b": own, "c": inheriting}.items():
        each.handler(name=name)(lambda ctx: ctx.state)
    app.include(own)
    app.include(inheriting)

    async with Worker(app, cluster.address), AsyncClient(cluster.address) as client:
        assert [await (await client.start(name)).result(10) for name in "abca"] == [
            "main",
            "own",
            "main",
            "main",
        ]
    assert history == ["open main", "open own", "close own", "close main"]


def test_middleware_wraps_every_attempt_outermost_first(cluster):
    tenant = contextvars.ContextVar("tenant")

    @cluster.app.middleware
    async def outer(ctx, call_next):
        tenant.set("acme")
        try:
            return f"outer({await call_next()})"
        except KeyError as error:
            raise Failure("mapped", code="LOOKUP") from error

    @cluster.app.middleware
    async def inner(ctx, call_next):
        return f"inner {ctx.handler}({await call_next()})"

    @cluster.handler
    def look_up(key: str):
        return {"tenant": tenant.get()}[key]

    assert cluster.start(look_up, "tenant").result(10) == "outer(inner look_up(acme))"
    assert cluster.finish(look_up, "other").error.code == "LOOKUP"


@pytest.mark.parametrize("kinds", ["pp", "pa", "ppp", "pap", "app", "apa", "papap", "papaa"])
def test_plain_middleware_shares_the_handlers_thread_however_it_is_mixed_with_async(cluster, kinds):
    """Each letter of `kinds` is a layer, p for plain or a for async.

    The last is the handler, and the rest middleware.
    """
    threads, path = {"p": set(), "a": set()}, contextvars.ContextVar("path", default="")

    def visit(kind):
        threads[kind].add(threading.current_thread())
        path.set(path.get() + kind)
        return path.get()

    def plain(ctx, call_next):
        visit("p")
        try:
            return call_next() + "p"
        finally:
            visit("p")

    async def awaiting(ctx, call_next):
        visit("a")
        return await call_next() + "a"

    def plain_handler(divisor):
        return f"{visit('p')} {1 // divisor} "

    async def async_handler(divisor):
        return f"{visit('a')} {1 // divisor} "

    for kind in kinds[:-1]:
        cluster.app.middleware(plain if kind == "p" else awaiting)
    cluster.handler(name="h")(plain_handler if kinds[-1] == "p" else async_handler)

    assert cluster.start("h", 1).result(10) == f"{kinds} 1 {kinds[-2::-1]}"
    assert [thread.name for thread in threads["p"]] == ["perdure-handler"]
    assert {thread.name for thread in threads["a"]} <= {"perdure-worker"}

    error = cluster.finish("h", 0).error
    assert error.message.startswith("ZeroDivisionError")
    assert "_handler" in error.traceback


def test_a_cancel_reaches_an_async_handler_through_plain_middleware(cluster):
    events = []

    @cluster.app.middleware
    def cleans_up(ctx, call_next):
        try:
            return call_next()
        except asyncio.CancelledError:
            events.append("cleaned up")
            raise

    @cluster.handler
    async def slow():
        events.append("began")
        await asyncio.sleep(60)

    run = cluster.start(slow)
    wait_until(lambda: events)
    run.cancel()
    wait_until(lambda: events == ["began", "cleaned up"], seconds=30)


def add_to(fee: int, point: "Point", ctx: "Context") -> "Point":
    return Point(point.x + fee)


class Till:
    def ring(self, point: "Point") -> "Point":
        return Point(point.x + 1)

    async def __call__(self, point: "Point") -> "Point":
        return self.ring(point)


def test_partials_bound_methods_and_callable_objects_are_handlers(cluster):
    partial = functools.partial
    callables = [Till().ring, Till(), partial(Till()), partial(add_to, 1), partial(add_to, fee=1)]
    callables.append(partial(passes_through(add_to), 1))
    handlers = [cluster.handler(name=f"h{n}")(fn) for n, fn in enumerate(callables)]
    handlers.append(cluster.app.workflow(name="w")(Till()))

    assert [cluster.start(each, Point(4)).result(10) for each in handlers] == [Point(5)] * 7
    with pytest.raises(
        InvalidRequest, match=r"a partial has no name of its own, so write app.handler\(name="
    ):
        cluster.handler(partial(add_to, 1))


def test_a_decorated_method_is_refused_where_it_is_defined():
    app = App()
    with pytest.raises(TypeError, match=r"Service.charge is a method.* app.handler\(Service\(\).charge\)"):

        class Service:
            @app.handler
            def charge(self, ctx: Context): ...

    with pytest.raises(TypeError, match=r"app.workflow\(Orders\(\).place\)"):

        class Orders:
            @app.workflow
            async def place(self, order: int): ...

    class Namespace:
        @app.handler
        @staticmethod
        def ship(order: int): ...

    assert list(app.handlers) == ["ship"]


CELL = """
@app.middleware
def wrap(ctx, call_next):
    return [call_next()]

@app.handler
def answer():
    return {}
"""


def test_running_a_notebooks_cell_again_redefines_what_it_registers(cluster):
    notebook = {"__name__": "__main__", "app": cluster.app}
    for answer in (1, 1, 2):
        exec(CELL.format(answer), notebook)
    assert cluster.start("answer").result(10) == [2]

    with pytest.warns(RuntimeWarning, match="a running worker keeps the old one"):
        exec(CELL.format(3), notebook)
    with pytest.raises(InvalidRequest, match="already a handler named 'answer'"):
        exec("@app.handler(name='answer')\ndef other(): ...", notebook)


def test_two_functions_of_one_name_in_a_program_are_refused():
    with pytest.raises(InvalidRequest, match="already a handler named 'answer'"):
        exec(CELL.format(1) + CELL.format(2), {"__name__": "__main__", "app": App()})

    app = App()
    exec(CELL.format(1), {"__name__": "billing", "app": app})
    with pytest.raises(InvalidRequest, match="already a handler named 'answer'"):
        exec(CELL.format(1), {"__name__": "marketing", "app": app})


def test_a_handlers_slots_cap_it_and_hold_up_no_other(cluster):
    running, most, release = set(), [], threading.Event()

    @cluster.handler(slots=2)
    def capped(ctx: Context):
        running.add(ctx.stage)
        most.append(len(running))
        release.wait(30)
        running.remove(ctx.stage)

    @cluster.handler
    def free(): ...

    run = cluster.start(Pipeline("p").add(*(Stage(f"s{n}", capped, depends_on=[]) for n in range(30))))
    wait_until(lambda: len(running) == 2)
    cluster.start(free).result(10)
    assert [stage.status for stage in run.view().stages.values()].count("RUNNING") == 2

    release.set()
    assert run.wait(25).status == "COMPLETED"
    assert max(most) == 2


async def test_a_worker_in_a_service_uses_its_loop_and_drains_on_exit(cluster):
    began, may_finish = asyncio.Event(), asyncio.Event()

    @cluster.handler
    async def slow():
        began.set()
        await may_finish.wait()
        return "drained"

    async with Worker(cluster.app, cluster.address, worker_id="in-service"):
        run = cluster.client.start(slow)
        await began.wait()
        assert stage_when(run, "slow", "RUNNING").attempts[0].worker == "in-service"
        asyncio.get_running_loop().call_later(0.2, may_finish.set)

    assert run.result(0) == "drained"
    assert "in-service" not in [worker.id for worker in cluster.client.workers()]


@pytest.mark.parametrize("kind", ["handler", "workflow"])
def test_a_decorator_that_is_given_more_options_keeps_its_earlier_ones(timed, kind):
    retried = getattr(timed.app, kind)(name="earlier", retry=Retry(max_retries=2))

    @retried(name="later")
    async def fail():
        raise Failure("It never works.")

    assert timed.client.start(fail).wait(60).stages["later"].retry_count == 2

import asyncio
import inspect
import pickle
import signal
import subprocess
import sys
import textwrap

import pytest

import perdure
from perdure import (
    AsyncClient,
    AsyncEntity,
    AsyncRun,
    Client,
    Entity,
    Failure,
    PerdureError,
    Pipeline,
    Run,
    RunCancelled,
    RunFailed,
)


def python(source, *args, **options):
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def public_methods(kind):
    return {
        name: getattr(kind, name)
        for name in dir(kind)
        if name[0] != "_" and callable(getattr(kind, name, None))
    }


@pytest.mark.parametrize(
    ("blocking", "awaiting"),
    [
        (Client, AsyncClient),
        (Run, AsyncRun),
        (Entity, AsyncEntity),
        (type(Client().schedules), type(AsyncClient().schedules)),
    ],
)
def test_the_async_client_has_the_same_methods_awaited(blocking, awaiting):
    plain, awaited = public_methods(blocking), public_methods(awaiting)
    assert plain.keys() == awaited.keys()
    for name, method in awaited.items():
        # `entity` only makes a handle, and sends nothing.
        assert inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method) or name == "entity"
        assert inspect.signature(method).parameters == inspect.signature(plain[name]).parameters


def test_an_async_client_works_from_one_loop_after_another(cluster):
    @cluster.handler
    async def double(n: int) -> int:
        return 2 * n

    cluster.serve()
    client = AsyncClient(cluster.address)

    async def use():
        runs = await asyncio.gather(*(client.start(double, n) for n in range(50)))
        assert await asyncio.gather(*(run.result(30) for run in runs)) == list(range(0, 100, 2))

        (run,) = await client.start_many([Pipeline("p").stage("a", "unserved")])
        await (await client.get_run(run.id)).cancel()
        with pytest.raises(RunCancelled):
            await run.result()

    asyncio.run(use())
    asyncio.run(use())
    asyncio.run(client.close())
    with pytest.raises(PerdureError, match="the client is closed"):
        asyncio.run(client.workers())


def test_a_client_works_after_a_fork_and_ignores_proxy_settings(cluster):
    finished = python(
        """
        import os, sys, perdure
        client = perdure.Client(sys.argv[1].replace("127.0.0.1", "localhost"))
        run = client.start("h")
        if os.fork() == 0:
            print(client.get_run(run.id).view().status, flush=True)
            os._exit(0)
        os.wait()
        print(run.view().status)
        """,
        cluster.address,
        env={"https_proxy": f"http://{cluster.address}"},
    )
    assert finished.stdout.split() == ["RUNNING", "RUNNING"]


@pytest.mark.slow
def test_embedded_prints_nothing_and_its_runs_go_on_in_the_next_process(tmp_path):
    source = """
        import sys, perdure
        app = perdure.App()
        app.handler(name="fails")(lambda: 1 / 0)
        if sys.argv[1] == "second":
            app.handler(name="greet")(lambda name: f"Hello, {name}")

        with perdure.embedded(app) as client:
            assert client.start("fails").wait(30).status == "FAILED"
            run = client.start("greet", "Ada", idempotency_key="once")
            if run.existed:
                print(run.result(30))
        """
    printed = [python(source, which, cwd=tmp_path) for which in ("first", "second")]
    assert [(each.stdout, each.stderr, each.returncode) for each in printed] == [
        ("", "", 0),
        ("Hello, Ada\n", "", 0),
    ]


async def test_embedded_can_be_awaited_and_frees_its_database(db):
    app = perdure.App()

    @app.handler
    async def same_loop():
        return asyncio.get_running_loop() is loop

    loop = asyncio.get_running_loop()
    for _ in range(2):
        async with perdure.embedded(app, db) as client:
            assert await (await client.start(same_loop)).result(30) is True


def test_importing_perdure_loads_nothing_of_the_server():
    finished = python("import sys, perdure; print(*{name.split('.')[0] for name in sys.modules})")
    loaded = set(finished.stdout.split())
    assert "perdure" in loaded
    assert not loaded & {"perdure_server", "sqlalchemy", "alembic", "typer", "rich"}


def test_every_export_is_documented():
    for name in perdure.__all__:
        exported = getattr(perdure, name)
        assert exported.__doc__, name
        assert all(
            method.__doc__ for method in public_methods(exported).values() if inspect.isfunction(method)
        ), name


def test_errors_survive_pickling():
    for error in (Failure("m", code="C", details=[1]), RunFailed("r", "s", "C", "m"), RunCancelled("r")):
        copy = pickle.loads(pickle.dumps(error))
        assert (str(copy), vars(copy)) == (str(error), vars(error))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
async def test_awaited_calls_outlast_a_restart_of_the_server(own_cluster, number):
    cluster = own_cluster()
    async with AsyncClient(cluster.address) as client:
        first = await client.start("h")
        result = asyncio.create_task(first.result(60))
        await first.view()

        cluster.server.send(number)
        second = asyncio.create_task(client.start("other"))
        await asyncio.to_thread(cluster.server.wait)
        assert "Traceback" not in cluster.server.output
        await asyncio.to_thread(cluster.server.start)

        cluster.raw.succeed(cluster.raw.lease(), "after the restart")
        assert await result == "after the restart"
        started = [(await second).id, first.id]
        assert [run.id for run in await client.runs()] == started


async def test_awaited_calls_may_be_large_refused_or_abandoned_side_by_side(cluster):
    large = "x" * (2**21 - 2)
    async with AsyncClient(cluster.address) as client:
        runs = await asyncio.gather(*(client.start("h", large) for _ in range(20)))
        abandoned = asyncio.create_task(runs[0].result())
        *views, missing = await asyncio.gather(
            *(run.view() for run in runs), client.get_run("nope"), return_exceptions=True
        )
        abandoned.cancel()

        assert [view.stages["h"].input == large for view in views] == [True] * 20
        assert isinstance(missing, perdure.NotFound)
        await runs[0].cancel()


def test_a_program_ends_though_its_async_client_was_never_closed(cluster):
    source = (
        "import asyncio, sys, perdure; print(asyncio.run(perdure.AsyncClient(sys.argv[1]).find_run('none')))"
    )
    finished = python(source, cluster.address)
    assert (finished.stdout, finished.stderr, finished.returncode) == ("None\n", "", 0)


def test_a_timeout_says_what_the_run_waits_on(cluster):
    with pytest.raises(
        TimeoutError, match="not ended after 0 s: stage 'mrak': no worker serves handler 'mrak'"
    ):
        cluster.start("mrak").result(0)


def test_runs_are_found_by_the_type_of_their_failure_and_no_status_matches_none(cluster):
    @cluster.handler
    def look_up_or_parse(text: str):
        return {}[text] if text == "key" else int(text)

    def found(**filters):
        return [run.id for run in cluster.client.runs(name="look_up_or_parse", **filters)]

    missing, unreadable = (cluster.start(look_up_or_parse, text).wait(60).id for text in ("key", "value"))
    assert found(failed_type="KeyError") == [missing]
    assert found(status=None) == found(status=iter(["failed"])) == [unreadable, missing]
    assert found(status=[]) == found(status=set()) == found(status=iter(())) == []
    with pytest.raises(perdure.InvalidRequest, match="failed_type"):
        found(failed_type=KeyError)

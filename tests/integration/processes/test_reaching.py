"""Which handlers a child process can reach, and how the others are refused."""

import os
import subprocess
import sys
import threading
from contextlib import asynccontextmanager
from functools import partial

import pytest

from perdure import App, Context, InvalidRequest
from perdure.testing import Environment


def scale(factor: int, number: int) -> int:
    return factor * number


def read_state(ctx: Context) -> list:
    return [ctx.state, os.getpid()]


@asynccontextmanager
async def lifespan():
    yield "state"


class Till:
    def __init__(self, held):
        self.held = held

    def count(self) -> int:
        return self.held


def closure():
    def inner(): ...

    return inner


@pytest.mark.slow
def test_an_app_from_a_factory_is_served_if_its_parts_can_be_reached():
    app, included = App(lifespan=lifespan), App()
    included.handler(process=True)(read_state)
    app.handler(name="triple", process=True)(partial(scale, 3))
    app.handler(process=True)(Till(4).count)
    app.include(included)

    with Environment(app) as env:
        state, pid = env.client.start("read_state").result(60)
        assert (state, pid != os.getpid()) == ("state", True)
        assert (env.client.start("triple", 2).result(60), env.client.start("count").result(60)) == (6, 4)


def test_async_handlers_and_workflows_are_refused_when_they_are_defined():
    async def wait(): ...

    with pytest.raises(TypeError, match="'wait' is async, so it can't have process=True"):
        App().handler(process=True)(wait)
    with pytest.raises(TypeError, match="workflow 'wait' can't have process=True"):
        App().workflow(process=True)(wait)


@pytest.mark.parametrize(
    ("fn", "middleware", "reason"),
    [
        (lambda: 1, None, "its function: it is a lambda"),
        (closure(), None, "its function: 'closure.<locals>.inner' is defined inside a function"),
        (Till(threading.Lock()).count, None, "its function: it holds something that can't be pickled"),
        (read_state, lambda ctx, call_next: call_next(), "its middleware: it is a lambda"),
    ],
)
def test_what_a_child_cannot_reach_is_refused_when_the_worker_starts(fn, middleware, reason):
    app = App()
    app.handler(name="work", process=True)(fn)
    if middleware:
        app.middleware(middleware)

    with (
        pytest.raises(InvalidRequest, match=f"'work' has process=True, but .* can't reach {reason}"),
        Environment(app),
    ):
        pass


HEADER = "import asyncio, perdure\napp = perdure.App()\n"
HANDLER = "@app.handler(process=True)\ndef work(): ...\n"
SERVE = "with perdure.embedded(app): pass\n"
GUARD = "if __name__ == '__main__':\n"


def python(folder, source, *, as_file=True):
    (folder / "script.py").write_text(source)
    words = ["script.py"] if as_file else ["-c", source]
    return subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True, timeout=60)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "as_file", "reason"),
    [
        (HANDLER + SERVE, False, "'work' is not defined in a file, but in a notebook's cell"),
        (HANDLER + SERVE, True, "script.py starts a worker when it is imported; put that code under"),
        (GUARD + f" {HANDLER}{SERVE}".replace("\n", "\n "), True, "script.py does not define 'work'"),
    ],
    ids=["no file", "no guard", "under the guard"],
)
def test_a_script_that_a_child_cannot_import_is_refused(tmp_path, source, as_file, reason):
    finished = python(tmp_path, HEADER + source, as_file=as_file)
    assert reason in finished.stderr.splitlines()[-1], finished.stderr


SCRIPT = """
import asyncio, dataclasses, sys
from perdure import App, AsyncClient, Context, Retry, Worker

app = App()

class Flaky(Exception): ...

@dataclasses.dataclass
class Box:
    size: int

@app.handler(process=True, retry=Retry(1, interval=0.01, on=[Flaky]))
def grow(box: Box, ctx: Context) -> Box:
    if ctx.attempt == 1:
        raise Flaky
    return Box(box.size + 1)

async def main():
    async with Worker(app, ADDRESS), AsyncClient(ADDRESS) as client:
        print(await (await client.start(grow, Box(1))).result(60))

if __name__ == "__main__":
    asyncio.run(main())
"""


@pytest.mark.slow
def test_a_worker_in_a_script_serves_the_scripts_handlers_and_classes(server, tmp_path):
    finished = python(tmp_path, f"ADDRESS = {server.address!r}{SCRIPT}")
    assert (finished.stdout, finished.stderr) == ("Box(size=2)\n", "")

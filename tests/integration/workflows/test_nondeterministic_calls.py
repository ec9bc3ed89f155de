"""Workflow code that reads the clock, draws a random number or has a side effect stalls. Other code does not."""

import asyncio
import copy
import dataclasses
import functools
import gc
import http.client
import http.server
import inspect
import logging
import logging.handlers
import os
import pickle
import random
import secrets
import shutil
import socket
import sqlite3
import ssl
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import urllib.request
import uuid
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, redirect_stdout, suppress
from datetime import UTC, date, datetime
from pathlib import Path
from random import random as chance
from time import time as clock
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import httpx
import psycopg
import pytest
import requests
import trustme
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr

from lib.processes import wait_until
from perdure import App, HistoryMismatch, workflow
from perdure.testing import Environment, replay
from tests.support.cluster import stage_when

NOW, SHARED_GENERATOR = datetime.now, random.Random()


class Stamped(BaseModel):
    at: datetime = Field(default_factory=datetime.now)


class Private(BaseModel):
    _at: float = PrivateAttr(default_factory=time.time)


@dataclasses.dataclass
class Ticket:
    id: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)


class Moment(datetime):
    pass


def app_of(body):
    """An app whose workflow `main` calls this function, awaits it if it is async, and then takes a step."""
    app = App()
    done = app.handler(name="done")(lambda: "done")

    @app.workflow
    async def main():
        if inspect.iscoroutine(result := body()):
            await result
        return await done()

    return app


@pytest.fixture(scope="module")
def history():
    with Environment(app_of(lambda: None)) as env:
        run = env.client.start("main")
        run.result(10)
        return run.history()


def stall_of(body, history):
    with pytest.raises(HistoryMismatch) as caught:
        replay(app_of(body), history)
    return str(caught.value)


def line_of(function, offset=0):
    return f"{__file__}, line {function.__code__.co_firstlineno + offset}"


@pytest.fixture
def bank():
    """An HTTP server that keeps its connections open, and counts payments."""
    payments = []

    class Payments(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            payments.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Payments) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        yield SimpleNamespace(
            server=server, url=url, payments=payments, pay=functools.partial(opener.open, url, b"pay")
        )
        server.shutdown()


READINGS = {
    "reads an environment variable": [
        lambda: os.environ["PATH"],
        lambda: os.environ.get("DISCOUNT"),
        lambda: os.getenv("DISCOUNT", "0"),
        lambda: "DISCOUNT" in os.environ,
        lambda: dict(os.environ),
        lambda: os.environb.get(b"DISCOUNT"),
    ],
    "workflow.now()": [
        lambda: time.time(),
        lambda: time.time_ns(),
        lambda: time.monotonic(),
        lambda: time.perf_counter(),
        lambda: time.process_time(),
        lambda: time.clock_gettime(time.CLOCK_REALTIME),
        lambda: time.gmtime(),
        lambda: time.localtime(None),
        lambda: time.strftime("%Y"),
        lambda: clock(),
        lambda: functools.partial(clock)(),
        lambda: datetime.now(),
        lambda: datetime.now(tz=UTC),
        lambda: datetime.utcnow(),
        lambda: datetime.today(),
        lambda: date.today(),
        lambda: Moment.now(),
        lambda: NOW(),
        lambda: Stamped(),
        lambda: Private(),
    ],
    "workflow.random()": [
        lambda: random.random(),
        lambda: chance(),
        lambda: random.choice("abc"),
        lambda: random.shuffle([1, 2, 3]),
        lambda: random.Random().random(),
        lambda: random.SystemRandom().randint(1, 6),
        lambda: SHARED_GENERATOR.uniform(0, 1),
        lambda: os.urandom(4),
    ],
    "workflow.uuid()": [
        lambda: uuid.uuid4(),
        lambda: uuid.uuid1(node=1),
        lambda: getattr(uuid, "uuid7", uuid.uuid4)(),
        lambda: Ticket(),
    ],
    "a secret in an @app.handler": [
        lambda: secrets.token_hex(),
        lambda: secrets.choice("abc"),
    ],
    "asyncio.sleep": [
        lambda: time.sleep(3600),
    ],
}


@pytest.mark.filterwarnings("ignore:datetime.datetime.utcnow")
@pytest.mark.parametrize(
    ("body", "advice"),
    [
        pytest.param(body, advice, id=inspect.getsource(body).strip(" ,\n").removeprefix("lambda: "))
        for advice, bodies in READINGS.items()
        for body in bodies
    ],
)
def test_a_value_that_would_differ_stalls_naming_the_line_and_what_to_use(history, body, advice):
    stall = stall_of(body, history)
    assert f" at {line_of(body)} (reached from {line_of(app_of, 7)})" in stall
    assert advice in stall


def test_a_call_is_seen_in_code_that_the_interpreter_has_specialized(history):
    def read(times):
        return [(clock(), chance(), datetime.now(), os.urandom(1)) for _ in range(times)]

    read(5_000)
    assert "reads the clock" in stall_of(lambda: read(1), history)
    assert len(set(read(5_000))) == 5_000


def test_nothing_is_written_to_a_descriptor_but_for_the_standard_streams(history, tmp_path):
    with open(tmp_path / "ledger", "wb") as ledger:
        assert "through os.write()" in stall_of(lambda: os.write(ledger.fileno(), b"paid"), history)
    assert (tmp_path / "ledger").read_bytes() == b""
    replay(app_of(lambda: os.write(2, b"")), history)


def test_a_loop_that_waits_for_the_clock_is_stopped(history):
    async def wait():
        deadline = time.monotonic() + 3600
        while time.monotonic() < deadline:
            await asyncio.sleep(0)

    assert line_of(wait, 1) in stall_of(wait, history)


EFFECTS = {
    "the file system": [
        lambda folder: open(folder / "new", "w"),  # noqa: SIM115
        lambda folder: (folder / "new").write_text("x"),
        lambda folder: (folder / "new").touch(),
        lambda folder: (folder / "new").mkdir(),
        lambda folder: (folder / "old").read_text(),
        lambda folder: (folder / "old").exists(),
        lambda folder: (folder / "old").unlink(),
        lambda folder: (folder / "old").rename(folder / "new"),
        lambda folder: list(folder.iterdir()),
        lambda folder: shutil.copy(folder / "old", folder / "new"),
        lambda folder: shutil.rmtree(folder),
        lambda folder: tempfile.mkstemp(dir=folder),
    ],
    "a database": [
        lambda folder: sqlite3.connect(folder / "new"),
    ],
    "another process": [
        lambda folder: subprocess.run(["touch", folder / "new"]),
        lambda folder: os.system(f"touch {folder}/new"),
    ],
    "another thread": [
        lambda folder: threading.Thread(target=(folder / "new").touch).start(),
        lambda folder: ThreadPoolExecutor().submit((folder / "new").touch).result(),
    ],
}


@pytest.mark.parametrize(
    ("effect", "what"),
    [
        pytest.param(effect, what, id=inspect.getsource(effect).partition(": ")[2].strip(",\n"))
        for what, effects in EFFECTS.items()
        for effect in effects
    ],
)
def test_a_side_effect_is_stopped_before_it_happens_even_if_the_code_catches_everything(
    history, tmp_path, effect, what
):
    (tmp_path / "old").touch()

    def body():
        with suppress(BaseException):
            effect(tmp_path)

    assert f"uses {what} at {line_of(effect)}" in stall_of(body, history)
    assert os.listdir(tmp_path) == ["old"]


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("library", ["http.client", "requests", "httpx"])
def test_a_request_is_not_sent_on_a_new_connection_or_on_an_open_one(history, bank, library, is_open):
    connection = http.client.HTTPConnection(*bank.server.server_address)
    session, client = requests.Session(), httpx.Client(trust_env=False, verify=False)
    session.trust_env = False
    pay = {
        "http.client": lambda: (connection.request("POST", "/", b"pay"), connection.getresponse().read()),
        "requests": lambda: session.post(bank.url, b"pay"),
        "httpx": lambda: client.post(bank.url, content=b"pay"),
    }[library]

    with closing(connection), session, client:
        if is_open:
            pay()
        assert f"uses the network at {line_of(pay)}" in stall_of(pay, history)

        # Outside a workflow, as in a handler, the same client still works.
        connection.close()
        pay()
    assert len(bank.payments) == 1 + is_open


def test_nothing_is_sent_on_an_open_tls_connection(history):
    authority = trustme.CA()
    serving, trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("bank").configure_cert(serving)
    authority.configure_trust(trusting)
    near, far = socket.socketpair()

    with ThreadPoolExecutor() as pool:
        accepted = pool.submit(serving.wrap_socket, far, server_side=True)
        with trusting.wrap_socket(near, server_hostname="bank") as client, accepted.result() as server:
            assert "uses the network" in stall_of(lambda: client.sendall(b"pay"), history)
            client.sendall(b"end")
            assert server.recv(3) == b"end"


def test_nothing_is_written_through_an_open_database_connection(history, db):
    is_sqlite = db.startswith("sqlite")
    opened = sqlite3.connect(":memory:", check_same_thread=False) if is_sqlite else psycopg.connect(db)
    with closing(opened) as connection:
        connection.execute("create table paid (cents int)")
        assert "uses a database" in stall_of(
            lambda: connection.execute("insert into paid values (1)"), history
        )
        assert connection.execute("select * from paid").fetchall() == []


@pytest.mark.slow
def test_a_worker_stalls_the_run_and_sends_nothing_of_that_turn(cluster, bank):
    def pay():
        workflow.values["paid"] = True
        with suppress(Exception):
            bank.pay()

    cluster.serve(app_of(pay))
    run = cluster.start("main")
    stage_when(run, "main", "STALLED")

    view = run.view()
    assert f"uses the network at {line_of(pay, 3)}" in view.waiting_on
    assert (bank.payments, view.values, list(view.stages)) == ([], {}, ["main"])


def test_a_stalled_run_goes_on_once_its_code_is_mended(timed):
    timed.app = app_of(lambda: uuid.uuid4())
    run = timed.start("main")
    assert "through uuid.uuid4(). A replay would get another value, so use workflow.uuid()." in (
        run.view().waiting_on
    )

    timed.app = app_of(lambda: workflow.uuid())
    timed.restart(after=600)
    assert timed.client.get_run(run.id).result(10) == "done"


def test_closing_a_waiting_workflow_does_not_do_the_side_effects_of_its_finally(timed, bank):
    closed = []

    async def wait():
        try:
            await workflow.wait_for_signal("go")
        finally:
            closed.append(True)
            bank.pay()

    timed.app = app_of(wait)
    replay(timed.app, timed.start("main").history())
    timed.close()
    wait_until(lambda: len(closed) == 2, "both executions to be closed")
    assert bank.payments == []


def test_a_history_that_began_under_the_first_rules_is_not_checked(history, bank):
    history = copy.deepcopy(history)
    del history["workflows"][0]["records"][0]["entry"]["started"]["rules"]
    replay(app_of(lambda: (uuid.uuid4(), bank.pay())), history)
    assert bank.payments == [b"pay"]


def test_unchecked_holds_across_awaits_and_for_the_tasks_that_it_awaits(history, tmp_path):
    async def write():
        (tmp_path / "written").write_text(str(time.time()))

    async def body():
        with workflow.unchecked():
            with workflow.unchecked():
                await asyncio.sleep(0)
            await asyncio.gather(write())
            uuid.uuid4()

    replay(app_of(body), history)
    assert (tmp_path / "written").exists()
    with workflow.unchecked():
        asyncio.run(write())


async def read_clock():
    await asyncio.sleep(0)
    time.time()


async def beside_the_block():
    other = asyncio.create_task(read_clock())
    with workflow.unchecked():
        await other


async def after_the_block():
    with workflow.unchecked():
        await asyncio.sleep(0)
    await read_clock()


async def outliving_the_block():
    with workflow.unchecked():
        other = asyncio.create_task(read_clock())
    await other


@pytest.mark.parametrize("body", [beside_the_block, after_the_block, outliving_the_block])
def test_unchecked_covers_nothing_else(history, body):
    assert line_of(read_clock, 2) in stall_of(body, history)


def test_computing_with_times_and_seeded_generators_is_allowed(history):
    results = []

    def compute():
        generator, reseeded = random.Random(workflow.random()), random.Random()
        reseeded.seed(workflow.random())
        now = workflow.now()
        results.append(
            [
                (generator.random(), generator.sample(range(100), 3), copy.deepcopy(generator).gauss()),
                (reseeded.randint(1, 10**9), workflow.uuid(), uuid.uuid5(uuid.NAMESPACE_DNS, "a")),
                (now.strftime("%c"), now.astimezone(ZoneInfo.no_cache("Asia/Tokyo")), Stamped(at=now)),
                (time.gmtime(0), time.strftime("%Y", now.timetuple()), datetime.strptime("2030", "%Y")),
                (date.fromtimestamp(0), Path("a") / "b", asyncio.get_running_loop().time()),
            ]
        )

    for _ in range(2):
        replay(app_of(compute), history)
    assert results[0] == results[1]


def test_a_library_may_read_environment_variables(history):
    def body():
        shutil.get_terminal_size()
        urllib.request.getproxies_environment()
        with workflow.unchecked():
            os.getenv("DISCOUNT")

    replay(app_of(body), history)


def test_logging_printing_warnings_and_tracebacks_are_allowed(history, tmp_path, bank):
    class Forwarding(logging.Handler):
        def emit(self, record):
            bank.pay()

    class Stamping:
        def write(self, text):
            with open(tmp_path / "printed", "a") as file:
                file.write(f"{datetime.now()} {text}")

    logger = logging.Logger("shop")
    rotating = logging.handlers.RotatingFileHandler(tmp_path / "log", maxBytes=1, backupCount=1, delay=True)
    logger.handlers = [Forwarding(), rotating]

    def report():
        logger.error("logged", stack_info=True)
        workflow.log.info("logged")
        print("printed")  # noqa: T201
        warnings.warn("warned", stacklevel=1)
        traceback.format_stack()
        inspect.stack()

    with closing(rotating), redirect_stdout(Stamping()), pytest.warns(UserWarning, match="warned"):
        replay(app_of(report), history)
    assert "logged" in (tmp_path / "log").read_text()
    assert "printed" in (tmp_path / "printed").read_text()
    assert bank.payments == [b"pay"]


def test_imports_and_lazy_schemas_are_allowed(history, tmp_path, monkeypatch):
    (tmp_path / "loaded_late.py").write_text("import time, uuid\nAT, ID = time.time(), uuid.uuid4()")
    monkeypatch.syspath_prepend(tmp_path)

    def load():
        class Lazy(BaseModel):
            model_config = ConfigDict(defer_build=True, use_attribute_docstrings=True)
            at: datetime = Field(default_factory=datetime.now)

        Lazy(at=workflow.now())
        Lazy.model_json_schema()
        __import__("loaded_late")

    replay(app_of(load), history)
    assert sys.modules.pop("loaded_late").AT


def test_tracing_is_allowed_and_the_traced_code_is_still_checked(history, tmp_path):
    provider = TracerProvider(shutdown_on_exit=False)
    tracer = provider.get_tracer("shop")

    @tracer.start_as_current_span("honest")
    async def honest():
        pass

    @tracer.start_as_current_span("careless")
    async def careless():
        time.time()

    with open(tmp_path / "spans", "w") as spans:
        provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(out=spans)))
        replay(app_of(honest), history)
        assert "reads the clock" in stall_of(careless, history)
    assert "honest" in (tmp_path / "spans").read_text()


def test_the_finalizers_of_other_code_are_allowed(history, tmp_path):
    class Resource:
        def __del__(self):
            (tmp_path / "deleted").touch()

    def suspended():
        try:
            yield
        finally:
            (tmp_path / "collected").touch()

    resources, cycles = [Resource()], [[suspended()]]
    weakref.finalize(resources[0], (tmp_path / "finalized").touch)
    next(cycles[0][0])
    cycles[0].append(cycles[0])

    replay(app_of(lambda: (resources.clear(), cycles.clear(), gc.collect())), history)
    assert sorted(os.listdir(tmp_path)) == ["collected", "deleted", "finalized"]


def test_a_profiler_may_time_the_garbage_collector(history):
    times = []
    gc.callbacks.append(note := lambda *_: times.append(time.perf_counter()))
    try:
        replay(app_of(lambda: gc.collect(0)), history)
    finally:
        gc.callbacks.remove(note)
    assert times


def test_other_threads_are_unaffected_while_workflow_code_runs(history, tmp_path, bank):
    is_running, may_end = threading.Event(), threading.Event()
    functions = [time.time, os.stat, open, datetime.now]

    def describe():
        return [
            (each.__name__, each.__doc__, type(each), pickle.loads(pickle.dumps(each))) for each in functions
        ]

    before = describe()
    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        stack.callback(may_end.set)
        replayed = pool.submit(replay, app_of(lambda: (is_running.set(), may_end.wait())), history)
        assert is_running.wait(30)

        assert describe() == before
        assert os.stat in os.supports_fd
        assert abs(Stamped().at.timestamp() - clock()) < 60
        assert type(Moment.now(tz=UTC)) is Moment
        assert random.Random(1).random() == 0.13436424411240122
        assert uuid.uuid4() != uuid.uuid4()
        bank.pay()
        with pytest.raises(FileNotFoundError):
            (tmp_path / "absent").read_text()
        with pytest.raises(TypeError, match="tzinfo"):
            datetime.now("UTC")

    replayed.result()
    assert os.stat in os.supports_fd
    assert time.time.__self__ is time


def test_a_default_that_perdure_fills_in_while_decoding_is_not_the_codes_mistake(timed):
    @timed.app.workflow
    async def main(stamped: Stamped):
        return stamped.at.year > 2000

    assert timed.start("main", {}).result(10) is True

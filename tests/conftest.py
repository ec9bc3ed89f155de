import gc
import os
import shutil
import signal
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from lib.postgres import postgres_programs, throwaway_postgres
from lib.processes import Server
from tests.support.cluster import Cluster
from tests.support.timed import Timed

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A test that needs a database runs on SQLite and on PostgreSQL. Its PostgreSQL run is marked slow, unless
# the test is under one of these folders, whose tests depend most on the SQL.
QUICK_ON_POSTGRESQL = [Path(__file__).parent / folder for folder in ("unit/engine", "unit/store")]
# Every test under these folders is marked slow.
SLOW = [Path(__file__).parent / folder for folder in ("faults", "integration/tools")]
LONGEST = [Path(__file__).parent / folder for folder in ("integration/tools", "simulation")]


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slow suites")
    parser.addoption(
        "--rewrite-scenarios", action="store_true", help="rewrite the traces in unit/core/scenarios"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with --slow")
    # A shell starts background jobs with SIGINT ignored, and the processes that tests start would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Many tests run the engine in this process, so it collects garbage as seldom as a server does.
    gc.set_threshold(20_000)


def pytest_collection_modifyitems(config, items):
    for item in items:
        on_postgresql = hasattr(item, "callspec") and item.callspec.params.get("new_db") == "postgresql"
        is_quick_there = any(map(item.path.is_relative_to, QUICK_ON_POSTGRESQL))
        if any(map(item.path.is_relative_to, SLOW)) or (on_postgresql and not is_quick_there):
            item.add_marker("slow")

    # The longest tests go first, or one process would still be running them when the others have finished.
    items.sort(key=lambda item: not any(map(item.path.is_relative_to, LONGEST)))

    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"nothing may be skipped under CI=true: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def needs_postgres():
    if postgres_programs() is None:
        pytest.skip("PostgreSQL's server programs are not installed")


@pytest.fixture(scope="session")
def postgres(needs_postgres):
    with throwaway_postgres() as running:
        # No test cuts the power, and a thousand databases take minutes to write to disk and to delete from it.
        running.execute("ALTER SYSTEM SET fsync = off")
        running.execute("SELECT pg_reload_conf()")
        yield running


@pytest.fixture(scope="session")
def grpcurl():
    return shutil.which("grpcurl") or pytest.skip("grpcurl is not installed")


@pytest.fixture(scope="session", params=["sqlite", "postgresql"])
def new_db(request, tmp_path_factory):
    """Gives a function that returns the URL of a new, empty database. A test that uses it runs on both databases."""
    if request.param == "postgresql":
        return request.getfixturevalue("postgres").new_database
    return lambda: f"sqlite:///{tmp_path_factory.mktemp('db')}/perdure.db"


@pytest.fixture(autouse=True)
def last_cleanups():
    """Gives an `ExitStack` that is closed after the test's other fixtures."""
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def db(new_db, last_cleanups, request):
    url = new_db()
    if url.startswith("postgresql"):
        last_cleanups.callback(request.getfixturevalue("postgres").drop_database, url)
    return url


@pytest.fixture(scope="session")
def shared_server(new_db):
    with Server(new_db()) as server:
        yield server


@pytest.fixture
def cluster(shared_server, tmp_path):
    """A real server with its default settings, which is shared with other tests."""
    with Cluster(shared_server, tmp_path) as made:
        yield made
        made.cancel_open_runs()
    assert "Traceback" not in shared_server.output


@pytest.fixture
def own_cluster(db, tmp_path):
    """Gives a function that starts a server for this test alone, so the test may kill that server."""
    with ExitStack() as stack:

        def make(lease_seconds=30, db=db):
            server = stack.enter_context(Server(db, "--lease-seconds", lease_seconds))
            return stack.enter_context(Cluster(server, tmp_path))

        yield make


@pytest.fixture
def timed(db):
    """The real engine on a virtual clock. It starts when it is first used, with the handlers registered by then."""
    with Timed(db) as made:
        yield made


@pytest.fixture
def unending():
    """Gives a function that makes a gRPC request stream, which sends some messages and stays open until the test
    ends.
    """
    ended = threading.Event()

    def requests(*messages):
        yield from messages
        ended.wait()

    yield requests
    ended.set()

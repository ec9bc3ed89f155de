from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from lib.browser import chromium, chromium_program
from lib.processes import Server
from tests.integration.browser.balancer import Balancer
from tests.support.cluster import Cluster

expect.set_options(timeout=60_000)


# The scope is the module, because Playwright's event loop in this thread would break another module's async tests.
@pytest.fixture(scope="module")
def browser():
    if chromium_program() is None:
        pytest.skip("Chromium is not installed")
    with chromium("--host-resolver-rules=MAP rebound.test 127.0.0.1") as running:
        yield running


@pytest.fixture
def site(request, tmp_path):
    """A server on SQLite with no runs, or what a mark of balancer.py asks for. The browser uses `site.url`."""
    with ExitStack() as stack:
        if getattr(request, "param", None) == "two servers":
            postgres = request.getfixturevalue("postgres")
            stack.callback(postgres.drop_database, db := postgres.new_database())
            servers = [stack.enter_context(Server(db)) for _ in range(2)]
            balancer = stack.enter_context(Balancer(*servers))
        else:
            servers, balancer = [stack.enter_context(Server(f"sqlite:///{tmp_path}/perdure.db"))], None

        cluster = stack.enter_context(Cluster(servers[0], tmp_path))
        cluster.balancer, cluster.url = balancer, (balancer or servers[0]).url
        yield cluster

        for server in servers:
            assert "Traceback" not in server.output
        if balancer:
            assert {server for _, _, server in balancer.navigations} == set(servers)


@pytest.fixture
def open_page(browser, site):
    """Gives a function that opens the front page.

    A console error fails the test, unless it reports an expected status. A test that submits a form must wait for the
    page that answers it, because closing a browser context in the middle of a navigation can hang for ever.
    """
    errors = []
    with ExitStack() as stack:

        def make(*, expecting=(), **options):
            def note(message):
                if message.type == "error" and not any(
                    f"status of {each}" in message.text for each in expecting
                ):
                    errors.append(message.text)

            page = stack.enter_context(browser.new_context(base_url=site.url, **options)).new_page()
            page.on("console", note)
            page.on("pageerror", errors.append)
            page.on("dialog", errors.append)
            page.goto("/")
            return page

        yield make
    assert errors == []


@pytest.fixture
def page(open_page):
    return open_page()

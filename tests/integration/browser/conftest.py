from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from lib.browser import chromium, chromium_program
from lib.processes import Server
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
def site(tmp_path):
    """A server with no runs. What differs between the databases is tested without a browser."""
    with Server(f"sqlite:///{tmp_path}/perdure.db") as server, Cluster(server, tmp_path) as cluster:
        yield cluster
        assert "Traceback" not in server.output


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

            page = stack.enter_context(browser.new_context(base_url=site.server.url, **options)).new_page()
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

import urllib.request
from contextlib import contextmanager

import pytest

from lib.processes import wait_until
from perdure import Worker
from perdure._util.background import in_background


@pytest.fixture
def serving(cluster):
    """Gives a context manager that runs a worker for an app, and is entered once the server lists the worker."""

    @contextmanager
    def serve(app, worker_id, on=cluster, **options):
        def is_listed():
            return worker_id in [each.id for each in on.client.workers()]

        with in_background(
            "worker", Worker(app, on.address, worker_id=worker_id, drain_seconds=0, **options)
        ):
            wait_until(is_listed, "the worker to connect")
            yield

    return serve


@pytest.fixture
def page(cluster):
    return lambda path: urllib.request.urlopen(cluster.server.url + path).read().decode()

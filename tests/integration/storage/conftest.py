import base64
import os
from contextlib import ExitStack

import pytest

from lib.processes import Server
from lib.s3 import seaweedfs_program, throwaway_s3
from tests.support.cluster import Cluster


@pytest.fixture
def store(tmp_path):
    return tmp_path / "blobs"


@pytest.fixture
def serve(db, tmp_path):
    """Gives a function that starts a server with these flags, for this test alone."""
    with ExitStack() as stack:

        def make(*flags, **options):
            return stack.enter_context(Cluster(stack.enter_context(Server(db, *flags, **options)), tmp_path))

        yield make


@pytest.fixture
def with_blobs(serve, store):
    cluster = serve("--blobs", store)
    yield cluster
    assert "Traceback" not in cluster.server.output


@pytest.fixture
def new_key_file(tmp_path):
    def make(name="key"):
        (tmp_path / name).write_bytes(base64.b64encode(os.urandom(32)) + b"\n")
        return tmp_path / name

    return make


@pytest.fixture(scope="module")
def s3():
    if seaweedfs_program() is None:
        pytest.skip("SeaweedFS is not installed")
    with throwaway_s3("scans") as running:
        yield running

import pytest

from lib.processes import Server
from tests.support.provider import Provider


@pytest.fixture(scope="session")
def new_db(tmp_path_factory):
    """Use SQLite only. An agent is a workflow, and workflows are tested on both databases."""
    return lambda: f"sqlite:///{tmp_path_factory.mktemp('db')}/perdure.db"


@pytest.fixture(scope="session")
def shared_server(new_db):
    with Server(new_db()) as server:
        yield server


@pytest.fixture
def provider():
    with Provider() as serving:
        yield serving

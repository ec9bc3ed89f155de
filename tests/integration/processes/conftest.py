import pytest

from lib.processes import Server


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """One server on SQLite, since nothing here depends on the database."""
    with Server(f"sqlite:///{tmp_path_factory.mktemp('db')}/perdure.db") as made:
        yield made

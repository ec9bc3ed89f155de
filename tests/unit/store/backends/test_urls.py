"""Database URLs are read as libpq reads them, and no part of a password is ever shown."""

import socket
import traceback
from contextlib import closing
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lib.processes import Server
from perdure import Unavailable
from perdure_server.store.backends import urls
from perdure_server.store.database import Database
from tests.support.cluster import execute, perdure


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def connected_to(url):
    with closing(Database(url)) as database, database.separate_connection() as connection:
        return connection.exec_driver_sql("SELECT current_database()").scalar()


@pytest.mark.parametrize(
    "form",
    [
        "postgres://postgres@127.0.0.1:{port}/{name}",
        "postgresql+psycopg://postgres:a%40b@127.0.0.1:{port}/{name}",
        "postgresql://postgres:a#b?c@127.0.0.1:{closed},127.0.0.1:{port}/{name}",
        "postgresql:///{name}?host=127.0.0.1,127.0.0.1&port={port}&user=postgres&password=a@b/c",
    ],
)
def test_the_forms_that_libpq_reads_connect(postgres, closed_port, form):
    name = postgres.new_database().rpartition("/")[2]
    assert connected_to(form.format(port=postgres.port, closed=closed_port, name=name)) == name


@pytest.mark.parametrize(
    ("url", "host"),
    [
        ("postgresql://%2Frun%2Fpostgresql/shop", "/run/postgresql"),
        ("postgresql:///shop?host=/run/postgresql", "/run/postgresql"),
        ("postgresql://[::1]/shop", "::1"),
    ],
)
def test_a_host_may_be_a_folder_or_an_ipv6_address(url, host):
    assert urls.parse(url).parameters == {"host": host, "dbname": "shop"}


def test_a_host_that_accepts_no_writes_is_refused(postgres):
    db = postgres.new_database()
    execute(db, f"ALTER DATABASE {db.rpartition('/')[2]} SET default_transaction_read_only = on")

    with pytest.raises(Unavailable, match="session is read-only"):
        Database(db)


def test_a_server_names_its_database_without_the_password(postgres):
    db = postgres.new_database()
    with Server(db.replace("postgres@", "postgres:hunter%402@") + "?password=hunter@2") as server:
        assert db.replace("postgres@", "postgres:***@") in server.output
        assert "hunter" not in server.output


def test_a_password_that_would_be_taken_for_a_host_is_refused_with_the_remedy():
    finished = perdure("db", "migrate", "--db", "postgresql://user:hunter@127.0.0.1/hunter@127.0.0.1/db")

    assert (finished.returncode, "write @ as %40" in finished.stderr) == (1, True)
    assert "hunter" not in finished.stderr


def test_a_misspelt_parameter_is_named():
    with pytest.raises(Unavailable, match='invalid URI query parameter: "sslmod"'):
        urls.parse("postgresql://user:hunter2@127.0.0.1/db?sslmod=require")


PASSWORDS = st.lists(st.sampled_from(["Zq", "77", "%ff", *"@/#?:,&=%[] "]), min_size=1, max_size=8).map(
    "".join
)
PLACES = [
    "postgresql://user:{}@127.0.0.1:5432/db",
    "postgresql://user:{}@127.0.0.1",
    "postgresql://user@127.0.0.1/db?password={}",
    "postgresql://127.0.0.1:5432?sslmode=disable&password={}",
]


@pytest.mark.parametrize("place", PLACES)
@given(password=PASSWORDS)
def test_no_part_of_an_unescaped_password_is_shown_or_taken_for_something_else(place, password):
    try:
        parsed = urls.parse(place.format(password))
        shown = repr(parsed) + repr({**parsed.parameters, "password": ""})
    except Unavailable as error:
        shown = "".join(traceback.format_exception(error, limit=0))

    assert "Zq" not in shown
    assert "77" not in shown


@pytest.mark.parametrize("place", PLACES)
@given(password=PASSWORDS)
def test_any_password_works_once_it_is_escaped(place, password):
    assert urls.parse(place.format(quote(password, safe=""))).parameters["password"] == password

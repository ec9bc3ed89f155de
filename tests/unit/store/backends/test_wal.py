"""SQLite's write-ahead log stays short while views overlap, and the writer never waits for a reader."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Event

import pytest

from lib.processes import wait_until
from perdure_server.store.backends import wal
from perdure_server.store.database import Database

LIMIT = 2**20


@pytest.fixture
def database(tmp_path, monkeypatch):
    monkeypatch.setattr(wal, "LIMIT_BYTES", LIMIT)
    with closing(Database(f"sqlite:///{tmp_path}/perdure.db", scratch=True)) as opened:
        with opened.writing() as connection:
            connection.exec_driver_sql("CREATE TABLE filler (data)")
        yield opened


@pytest.fixture
def log_size(tmp_path):
    return lambda: (tmp_path / "perdure.db-wal").stat().st_size


def write(database, size):
    with database.writing() as connection:
        connection.exec_driver_sql(f"INSERT INTO filler VALUES (zeroblob({size}))")


def count_rows(connection):
    return connection.exec_driver_sql("SELECT count(*) FROM filler").scalar()


def view(database):
    with database.viewing() as connection:
        return count_rows(connection)


def test_views_that_overlap_do_not_let_the_log_grow(database, log_size):
    def hold_a_view(begun, may_end):
        with database.viewing() as connection:
            count_rows(connection)
            begun.set()
            may_end.wait()

    sizes, older_may_end = [], Event()
    with ThreadPoolExecutor(2) as pool:
        for _ in range(40):
            begun, may_end = Event(), Event()
            pool.submit(hold_a_view, begun, may_end)
            # Each view begins before the older view ends, unless the log is over its limit and the new view must
            # wait.
            wait_until(lambda begun=begun: begun.is_set() or log_size() > LIMIT)
            older_may_end.set()
            older_may_end = may_end

            begun.wait()
            write(database, LIMIT // 4)
            sizes.append(log_size())
        older_may_end.set()

    assert max(sizes) < 2 * LIMIT


def test_the_writer_and_short_reads_go_on_while_a_view_waits_for_an_older_one(database, log_size):
    with ThreadPoolExecutor(1) as pool:
        with database.viewing() as older:
            count_rows(older)
            write(database, 2 * LIMIT)
            newer = pool.submit(view, database)

            write(database, 1)
            with database.reading() as connection:
                assert count_rows(connection) == 2
            assert not newer.done()

        assert newer.result() == 2
    assert log_size() <= LIMIT


def test_a_reader_in_another_program_stops_neither_views_nor_writes(database, log_size, tmp_path):
    with closing(sqlite3.connect(tmp_path / "perdure.db")) as backup:
        backup.executescript("BEGIN; SELECT count(*) FROM filler")
        write(database, 2 * LIMIT)
        assert view(database) == 1

        with database.viewing():
            write(database, 1)
            # This would wait for ever if every view tried again to empty the log.
            assert view(database) == 2

    write(database, 2 * LIMIT)
    assert view(database) == 3
    assert log_size() <= LIMIT

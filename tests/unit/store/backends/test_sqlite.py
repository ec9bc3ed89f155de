"""Statements work on an old SQLite, which allows only 999 variables in each."""

import sqlite3
from contextlib import closing

import pytest
import sqlalchemy as sa

from perdure import App, Pipeline, Stage
from perdure.testing import Environment
from perdure_server.store.database import Database


@pytest.fixture
def old_sqlite(monkeypatch):
    """Gives every SQLite connection the limit on variables of the versions before 3.32."""
    connect = sqlite3.connect

    def limited(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 999)
        return connection

    monkeypatch.setattr(sqlite3, "connect", limited)


@pytest.mark.slow
def test_a_large_run_works_and_is_shown_with_999_variables(old_sqlite):
    app, labels = App(), {f"key{n}": "it's?" for n in range(64)}
    app.handler(name="h")(lambda: 1)
    firsts = [Stage(f"first{n}", "h", depends_on=["go"]) for n in range(1100)]
    pipeline = Pipeline("p").wait_for_signal("go").add(*firsts)

    with Environment(app) as env:
        run = env.client.start(pipeline, labels=labels)
        assert len(run.view().stages) == 1101
        assert [each.id for each in env.client.runs(labels=labels)] == [run.id]

        run.signal("go")
        assert run.wait(60).status == "COMPLETED"


def test_values_beyond_the_limit_on_variables_arrive_unchanged(old_sqlite, tmp_path):
    values = ["it's", "?", '"?', "ü", -1, 0.1 + 0.2, 2**62, b"\0?'", None] * 120
    query = sa.select(sa.literal_column("'?'").label("a?"), *map(sa.literal, values))

    with closing(Database(f"sqlite:///{tmp_path}/perdure.db")) as database, database.reading() as connection:
        assert list(connection.execute(query).one()) == ["?", *values]

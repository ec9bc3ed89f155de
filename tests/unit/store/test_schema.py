from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from perdure_server.store import schema, tables
from perdure_server.store.database import Database


@pytest.fixture
def database(db):
    opened = Database(db)
    yield opened
    opened.close()


def test_the_migrations_make_the_schema_that_the_code_uses(database):
    with database.reading() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": schema.VERSION_TABLE})
        assert context.get_current_revision() == schema.HEAD
        assert compare_metadata(context, tables.metadata) == []

    assert ScriptDirectory(str(Path(schema.__file__).with_name("migrations"))).get_heads() == [schema.HEAD]


def test_a_commit_waits_for_the_disk(database):
    with database.writing() as connection:
        if database.shared:
            assert connection.scalar(sa.text("SHOW synchronous_commit")) == "on"
        else:
            settings = [
                connection.scalar(sa.text(f"PRAGMA {name}")) for name in ("journal_mode", "synchronous")
            ]
            assert settings == ["wal", 2]


def test_a_commit_waits_for_the_disk_even_where_postgresql_was_told_not_to(postgres):
    database = Database(postgres.new_database() + "?options=-c%20synchronous_commit%3Doff")
    with database.writing() as connection:
        assert connection.scalar(sa.text("SHOW synchronous_commit")) == "on"
    database.close()

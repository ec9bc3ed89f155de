import re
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


def sqlite_definitions(connection):
    """Yield the SQL of each index, and of each column, constraint and option of each table."""
    query = (
        "SELECT type, tbl_name, sql FROM sqlite_master WHERE type IN ('table', 'index') AND sql IS NOT NULL"
    )
    for kind, table, sql in connection.exec_driver_sql(query):
        sql = " ".join(sql.replace('"', "").split())
        if kind == "index":
            yield table, sql
            continue

        body, options = re.fullmatch(r"CREATE TABLE \w+ \((.*)\)(.*)", sql).groups()
        # A comma between parentheses, as in PRIMARY KEY (a, b), does not end a definition.
        for definition in [*re.split(r",(?![^()]*\))", body), options]:
            yield table, definition.strip()


def postgresql_definitions(connection):
    """Return the definition of each column, constraint and index, and the options of each table."""
    return connection.exec_driver_sql("""
        WITH tables AS (SELECT * FROM pg_class WHERE relkind = 'r' AND relnamespace = 'public'::regnamespace)
        SELECT relname, concat_ws(
            ' ', attname, format_type(atttypid, atttypmod), nullif(attcollation, 0)::regcollation,
            CASE WHEN attnotnull THEN 'NOT NULL' END, pg_get_expr(adbin, adrelid)
        )
        FROM tables
        JOIN pg_attribute ON attrelid = tables.oid AND attnum > 0 AND NOT attisdropped
        LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
        UNION ALL
        SELECT relname, pg_get_constraintdef(pg_constraint.oid)
        FROM tables JOIN pg_constraint ON conrelid = tables.oid AND contype != 't'
        UNION ALL
        SELECT relname, pg_get_indexdef(indexrelid)
        FROM tables JOIN pg_index ON indrelid = tables.oid AND NOT indisprimary
        UNION ALL
        SELECT relname, concat_ws(' ', relpersistence, reloptions) FROM tables
    """)


def definitions(connection):
    """Return the schema as the database itself reports it, as pairs of a table's name and one definition.

    The order of columns is left out, since a migration adds a column at the end. So are triggers, which only
    migrations create, and the names of primary keys, which PostgreSQL keeps when a table is renamed.
    """
    read = sqlite_definitions if connection.dialect.name == "sqlite" else postgresql_definitions
    return {(table, definition) for table, definition in read(connection) if table != schema.VERSION_TABLE}


def test_every_migrated_column_constraint_and_index_is_defined_as_the_code_defines_it(database, new_db):
    """Alembic's own comparison overlooks index predicates, defaults and primary keys."""
    empty = sa.create_engine(new_db().replace("postgresql:", "postgresql+psycopg:"), poolclass=sa.NullPool)
    with empty.begin() as connection:
        tables.metadata.create_all(connection)
        expected = definitions(connection)

    assert {table for table, _ in expected} == tables.metadata.tables.keys()
    with database.reading() as connection:
        assert definitions(connection) == expected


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

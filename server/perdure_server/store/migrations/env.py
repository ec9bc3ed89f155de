"""Alembic's entry point. `schema.upgrade` hands it an open transaction."""

from alembic import context

from perdure_server.store.schema import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()

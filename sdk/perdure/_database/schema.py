"""Lets an application manage Perdure's tables with its own migrations."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sqlalchemy import MetaData


def define_tables(metadata: "MetaData") -> None:
    """Add the tables of transaction handlers and of the outbox to a SQLAlchemy `MetaData`, such as Alembic's."""
    from perdure._database import tables

    for table in tables.metadata.tables.values():
        if table.name not in metadata.tables:
            table.to_metadata(metadata, schema=None)  # type: ignore[arg-type]

"""An application's own database, with one table of entries."""

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column


class Base(DeclarativeBase):
    pass


class Entry(Base):
    __tablename__ = "entries"

    id: Mapped[int] = mapped_column(primary_key=True)
    text: Mapped[str]


def sync_engine(url, **options):
    return sa.create_engine(url.replace("postgresql:", "postgresql+psycopg:"), **options)


def async_engine(url, **options):
    """The engine keeps no connections, so that any event loop may use it."""
    url = url.replace("postgresql:", "postgresql+psycopg:").replace("sqlite:", "sqlite+aiosqlite:")
    return create_async_engine(url, **{"poolclass": sa.NullPool, **options})


def add(text):
    return sa.insert(Entry).values(text=str(text)).returning(Entry.id)


class Shop:
    def __init__(self, url):
        self.url = url
        self.engine = sync_engine(url)
        Base.metadata.create_all(self.engine)

    def entries(self):
        with self.engine.connect() as db:
            return list(db.scalars(sa.select(Entry.text).order_by(Entry.id)))

    def count(self, table):
        with self.engine.connect() as db:
            return sa.inspect(db).has_table(table) and db.scalar(sa.text(f"SELECT count(*) FROM {table}"))

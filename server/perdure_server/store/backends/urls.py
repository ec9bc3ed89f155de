"""Parses database URLs. No error message or display name from this module contains any part of a password."""

import re
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy.exc import ArgumentError

from perdure._shared.extras import missing_extra
from perdure_server.store.errors import CannotOpen

# A driver's name, as in postgresql+psycopg://, is allowed and ignored.
_SCHEME = re.compile(r"(?P<kind>sqlite|postgresql|postgres)(\+\w+)?://")
# Splits the text after the scheme as libpq does: the credentials end at the first "@" that comes before any "/".
_PARTS = re.compile(r"((?P<credentials>[^@/]*)@)?(?P<place>[^?]*)(?P<query>.*)", re.DOTALL)
_HOW_TO_ESCAPE = (
    "in a user name, password or parameter, write @ as %40, / as %2F, % as %25, & as %26, = as %3D "
    "and a space as %20"
)


@dataclass(frozen=True)
class SqliteUrl:
    # The URL without any password, for messages and logs.
    name: str
    path: Path


@dataclass(frozen=True)
class PostgresqlUrl:
    # The URL without any password, for messages and logs.
    name: str
    # The connection parameters, by libpq's names for them.
    parameters: dict[str, str] = field(repr=False)


def parse(url: str) -> SqliteUrl | PostgresqlUrl:
    scheme = _SCHEME.match(url)
    if scheme is None:
        raise CannotOpen(
            "the database URL must look like sqlite:///perdure.db or postgresql://user@host/name"
        )
    return _sqlite(url) if scheme["kind"] == "sqlite" else _postgresql(url[scheme.end() :])


def _sqlite(url: str) -> SqliteUrl:
    try:
        parsed = sa.make_url(url)
    except (ArgumentError, ValueError):
        parsed = None
    if parsed is None or parsed.host or not parsed.database or parsed.database == ":memory:":
        raise CannotOpen("SQLite needs a file: sqlite:///relative.db or sqlite:////absolute/path.db")

    path = Path(parsed.database).expanduser().resolve()
    if path.is_dir():
        raise CannotOpen(f"cannot open the database {path}: it is a folder")
    return SqliteUrl(f"sqlite:///{parsed.database}", path)


def _postgresql(after_scheme: str) -> PostgresqlUrl:
    """Parse a PostgreSQL URL, and refuse it if it is unclear where the password ends.

    libpq could otherwise take part of the password for a host, a port or a database name, which would be sent to a DNS
    server and repeated in error messages.
    """
    parts = _PARTS.fullmatch(after_scheme)
    assert parts is not None
    credentials, place, query = parts["credentials"] or "", parts["place"], parts["query"]
    if "@" in place or re.search(r"\?(.*&)?\w*password=", credentials):
        raise _unreadable("it is not clear where the password ends")

    parameters = _read_with_libpq(after_scheme, query)
    if not re.fullmatch(r"[0-9,]*", parameters.get("port", "")):
        raise _unreadable("its port is not a number")

    user, has_password, _ = credentials.partition(":")
    shown_credentials = f"{user}:***@" if has_password else f"{user}@" if user else ""
    return PostgresqlUrl(f"postgresql://{shown_credentials}{place}", parameters)


def _read_with_libpq(after_scheme: str, query: str) -> dict[str, str]:
    if find_spec("psycopg") is None:
        raise CannotOpen(missing_extra("postgres", needed_by="PostgreSQL"))

    from psycopg import ProgrammingError
    from psycopg.conninfo import conninfo_to_dict

    try:
        return {name: str(value) for name, value in conninfo_to_dict(f"postgresql://{after_scheme}").items()}
    except UnicodeError:
        cause = "it is not UTF-8"
    except ProgrammingError as error:
        # libpq's message quotes the text that it could not parse. Keep the quote only if it cannot be part of a
        # password.
        cause = str(error).strip()
        if not cause.startswith("invalid URI query parameter") or "@" in query or "password" in query:
            cause = re.split(r"[^\w /%-]", cause)[0].strip()
    raise _unreadable(cause)


def _unreadable(cause: str) -> CannotOpen:
    return CannotOpen(f"cannot read the database URL: {cause}; {_HOW_TO_ESCAPE}")

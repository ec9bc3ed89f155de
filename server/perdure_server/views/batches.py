"""Reads rows in batches of bounded size in bytes.

A limit on the number of rows is not enough, since a row can be a thousand times as large as usual.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from perdure._shared import limits
from perdure_server.store import bulk
from perdure_server.store.row_format import Row

Item = TypeVar("Item")

BATCH_BYTES = limits.MIB
_SMALL_ROW_BYTES = 2 * limits.KIB


def batched(items: Iterable[Item], size_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Split `items` into batches of at most `BATCH_BYTES`. A larger item gets a batch to itself."""
    batch: list[Item] = []
    size = 0
    for item in items:
        item_size = size_of(item)
        if batch and size + item_size > BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(item)
        size += item_size
    if batch:
        yield batch


class WideTable:
    """Reads a table whose rows can be large in the `wide` columns.

    `query` returns small rows whole. For a large row it returns NULL in the wide columns, and `batches` reads
    the whole row later, when the caller reaches it. So ordinary rows take one statement, and no statement
    returns many large rows.
    """

    def __init__(self, table: sa.Table, *wide: str) -> None:
        self._table = table
        size: sa.ColumnElement[int] = sum(
            (_Length(table.c[name]) for name in wide[1:]), _Length(table.c[wide[0]])
        )
        is_small = size <= sa.literal_column(str(_SMALL_ROW_BYTES))
        columns = [
            sa.case((is_small, column)).label(column.name) if column.name in wide else column
            for column in table.columns
        ]
        self.query: sa.Select[Any] = sa.select(*columns, size)

    def batches(self, connection: sa.Connection, found: Sequence[Row]) -> Iterator[list[Row]]:
        """Yield the whole rows, in order. `found` is the rows that `query` returned."""
        key_width = len(self._table.primary_key)
        for batch in batched(found, lambda row: row[-1]):
            large = [row[:key_width] for row in batch if row[-1] > _SMALL_ROW_BYTES]
            whole = {row[:key_width]: row for row in bulk.select(connection, self._table, large)}
            rows = bulk.decrypted(connection, self._table, (row[:-1] for row in batch))
            yield [whole.get(row[:key_width]) or row for row in rows]


class _Length(FunctionElement[int]):
    """The size of a value in bytes. SQLite counts the characters of a text instead, which is near enough."""

    type = sa.Integer()
    inherit_cache = True


@compiles(_Length)
def _compile_length(length: _Length, compiler: SQLCompiler, **options: Any) -> str:
    # PostgreSQL can tell the number of bytes in a value without reading it, but not the number of characters.
    function = "octet_length" if compiler.dialect.name == "postgresql" else "length"
    return f"{function}({compiler.process(length.clauses, **options)})"

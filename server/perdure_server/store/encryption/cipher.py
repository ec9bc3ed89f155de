"""Encrypts and decrypts the columns that `tables.py` marks as encrypted, with AES-256-GCM.

An encrypted value is a header, a random nonce, and the ciphertext with its tag. The header is the byte 0xFF, the id of
the key, and the number of a period of about an hour. Each period has its own key, derived with HKDF, so that no key
gets near the number of random nonces that GCM allows. SQLite holds these bytes in any column. A text column of
PostgreSQL holds the character U+0001 and their base64.
No unencrypted value begins in either way, so a database can have both kinds while it is being encrypted.

The value's table, column and row are its associated data, so it can't be read in any other place. NULL and empty
values are stored as they are.
"""

import hashlib
import hmac
import os
import time
from binascii import a2b_base64, b2a_base64
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import sqlalchemy as sa
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from perdure._shared.errors import Unavailable
from perdure_server.store import tables
from perdure_server.store.encryption.key_file import KeyFile
from perdure_server.store.errors import Damaged

Row = Sequence[Any]

# The key of a connection's `info` under which `Database` puts the transaction's cipher.
CIPHER = "cipher"
_BINARY_MARK, _TEXT_MARK = b"\xff", "\x01"
_HEADER_BYTES, _NONCE_BYTES, _TAG_BYTES = 8, 12, 16
_DATA_AT = _HEADER_BYTES + _NONCE_BYTES
_PERIOD_SECONDS = 4096


class _Layout(NamedTuple):
    """Where a kind of row has its encrypted values."""

    # For each encrypted column: its index in the row, its name as associated data, and whether it is text.
    columns: tuple[tuple[int, bytes, bool], ...]
    # The row's key, formatted by `key_format`, is the rest of the associated data.
    key_of: Callable[[Row], Any]
    key_format: str


class Cipher:
    """The encryption of one database. `key_ids` are the keys that its values may have, and the first is for writing."""

    def __init__(self, key_ids: Sequence[str], key_file: KeyFile | None) -> None:
        self.key_ids = key_ids
        self.is_on = key_ids[0] != tables.UNENCRYPTED
        # How many bytes longer encryption makes a binary value.
        self.overhead = _DATA_AT + _TAG_BYTES if self.is_on else 0
        self._allows_unencrypted = tables.UNENCRYPTED in key_ids
        self._key_file = key_file
        self._aead = lru_cache(maxsize=1024)(self._derive)

    def require_keys(self) -> None:
        """Raise `Unavailable` unless the key file has every key that the database uses."""
        for key_id in self.key_ids:
            if key_id != tables.UNENCRYPTED:
                self._key(key_id)

    def encrypt(self, table: sa.Table, rows: Sequence[Row], *, has_strict_types: bool) -> Sequence[Row]:
        """Return whole rows as they are to be stored. With `has_strict_types`, a text column can't hold bytes."""
        if not self.is_on or (layout := _layout(table, ())) is None:
            return rows

        period = int(time.time()) // _PERIOD_SECONDS % 2**24
        header = _BINARY_MARK + bytes.fromhex(self.key_ids[0]) + period.to_bytes(3)
        encrypt, (columns, key_of, key_format) = self._aead(header).encrypt, layout
        nonces, end = os.urandom(_NONCE_BYTES * len(rows) * len(columns)), 0
        # SQLite's driver binds a bytearray much faster than bytes.
        start = bytearray(header)

        encrypted = list(map(list, rows))
        for row in encrypted:
            key = (key_format % key_of(row)).encode()
            for index, name, is_text in columns:
                if value := row[index]:
                    nonce = nonces[end : (end := end + _NONCE_BYTES)]
                    data = start + nonce + encrypt(nonce, value.encode() if is_text else value, name + key)
                    as_text = is_text and has_strict_types
                    row[index] = _TEXT_MARK + b2a_base64(data, newline=False).decode() if as_text else data
        return encrypted

    def decrypt(self, table: sa.Table, rows: Iterable[Row], columns: tuple[str, ...] = ()) -> list[Row]:
        """Return stored rows as they were written, or raise `Damaged`.

        The rows are whole unless `columns` names their columns, which must then include the table's key.
        """
        if not self.is_on or (layout := _layout(table, columns)) is None:
            return list(rows)

        decrypted: list[Row] = []
        for row in map(list, rows):
            key = (layout.key_format % layout.key_of(row)).encode()
            for index, name, is_text in layout.columns:
                if value := row[index]:
                    try:
                        row[index] = self._decrypt(value, name + key, is_text)
                    except (InvalidTag, ValueError, AttributeError):
                        raise _damaged(table, name, key) from None
            decrypted.append(tuple(row))
        return decrypted

    def is_current(self, table: sa.Table, row: Row) -> bool:
        """Return whether all the encrypted columns of a stored row have the key that is used for writing."""
        layout, start = _layout(table, ()), _BINARY_MARK + bytes.fromhex(self.key_ids[0])
        assert layout is not None
        # The last character of this base64 also depends on the period, but only on bits that are 0 until the year 2514.
        text_start = _TEXT_MARK + b2a_base64(start + b"\0").decode()[:7]
        values = filter(None, (row[index] for index, _, _ in layout.columns))
        return all(each.startswith(text_start if isinstance(each, str) else start) for each in values)

    def digest(self, data: bytes) -> str:
        """Return a digest that can be stored unencrypted, since nobody without the key can test a guess against it."""
        if not self.is_on:
            return hashlib.sha256(data).hexdigest()
        return hmac.digest(self._key(self.key_ids[0]), b"perdure digest " + data, "sha256").hex()

    def _decrypt(self, value: Any, associated_data: bytes, is_text: bool) -> Any:
        is_stored_as_text = isinstance(value, str)
        if not value.startswith(_TEXT_MARK if is_stored_as_text else _BINARY_MARK):
            if self._allows_unencrypted:
                return value
            raise InvalidTag

        data = a2b_base64(value[1:], strict_mode=True) if is_stored_as_text else value
        aead = self._aead(data[:_HEADER_BYTES])
        plain = aead.decrypt(data[_HEADER_BYTES:_DATA_AT], data[_DATA_AT:], associated_data)
        return plain.decode() if is_text else plain

    def _derive(self, header: bytes) -> AESGCM:
        if (key_id := header[1:5].hex()) not in self.key_ids:
            raise InvalidTag
        return AESGCM(HKDF(SHA256(), 32, None, b"perdure rows " + header).derive(self._key(key_id)))

    def _key(self, key_id: str) -> bytes:
        if self._key_file is None:
            raise Unavailable("the database is encrypted; give its key with --encryption-key-file")
        if (key := self._key_file.find(key_id)) is None:
            raise Unavailable(
                f"the database is encrypted with a key that {self._key_file.path} does not have"
            )
        return key


NO_ENCRYPTION = Cipher([tables.UNENCRYPTED], None)


def of(connection: sa.Connection) -> Cipher:
    """Return the cipher of the connection's transaction."""
    cipher: Cipher = connection.info.get(CIPHER, NO_ENCRYPTION)
    return cipher


def encrypted_columns(table: sa.Table) -> list[sa.Column[Any]]:
    return [column for column in table.columns if "encrypted" in column.info]


@cache
def _layout(table: sa.Table, names: tuple[str, ...]) -> _Layout | None:
    names = names or tuple(table.columns.keys())
    columns = tuple(
        (names.index(each.name), f"{table.name}.{each.name}\0".encode(), isinstance(each.type, sa.Text))
        for each in encrypted_columns(table)
        if each.name in names
    )
    if not columns:
        return None
    # A driver may return a number or a boolean as another type than was written, so each is formatted as an integer.
    formats = ("%s" if isinstance(each.type, sa.Text) else "%d" for each in table.primary_key)
    key_of = itemgetter(*(names.index(each.name) for each in table.primary_key))
    return _Layout(columns, key_of, "\0".join(formats))


def _damaged(table: sa.Table, name: bytes, key: bytes) -> Damaged:
    parts = dict(zip(table.primary_key.columns.keys(), key.decode().split("\0"), strict=False))
    where = ", ".join(f"{column} {value}" for column, value in parts.items())
    return Damaged(
        f"the server's stored data has been altered or damaged: {name.decode()[:-1]} can't be decrypted ({where})",
        parts.get("id" if table is tables.runs else "run_id", ""),
    )

"""The tables that Perdure keeps in the application's database. Times are seconds since the Unix epoch."""

import sqlalchemy as sa

metadata = sa.MetaData()

# MySQL's plain BLOB holds only 64 KiB.
_Bytes = sa.LargeBinary().with_variant(sa.LargeBinary(2**32 - 1), "mysql", "mariadb")
# SQLite numbers rows by itself only in a column of type INTEGER.
_RowNumber = sa.BigInteger().with_variant(sa.Integer(), "sqlite")

# A marker says that a stage's transaction has committed. Its times are on the server's clock.
markers = sa.Table(
    "perdure_transactions",
    metadata,
    sa.Column("idempotency_key", sa.String(128), primary_key=True),
    # The server's database and the application that the run belongs to.
    sa.Column("owner", sa.String(32), nullable=False),
    sa.Column("run_id", sa.String(64), nullable=False),
    # These five describe the attempt that committed.
    sa.Column("execution_id", sa.String(128), nullable=False),
    sa.Column("leased_at", sa.Double, nullable=False),
    sa.Column("resets", sa.Integer, nullable=False),
    sa.Column("poll_count", sa.Integer, nullable=False),
    sa.Column("input_digest", sa.String(64), nullable=False),
    # A `StoredOutcome`. It is NULL until the handler has returned.
    sa.Column("outcome", _Bytes),
    sa.Column("keep_seconds", sa.Double, nullable=False),
    # When the server first said that the key is spent, and when to ask it next.
    sa.Column("spent_at", sa.Double),
    sa.Column("check_at", sa.Double, nullable=False),
    sa.Index("perdure_transactions_to_check", "owner", "check_at"),
)

# An attempt that was leased before `leased_before` must not begin a transaction, since its marker may be deleted.
fences = sa.Table(
    "perdure_transaction_fences",
    metadata,
    sa.Column("owner", sa.String(32), primary_key=True),
    sa.Column("leased_before", sa.Double, nullable=False),
)

outbox = sa.Table(
    "perdure_outbox",
    metadata,
    sa.Column("id", _RowNumber, sa.Identity(), primary_key=True),
    sa.Column("outbox", sa.String(64), nullable=False),
    # An `OutboxRequest`.
    sa.Column("request", _Bytes, nullable=False),
    sa.Column("request_bytes", sa.Integer, nullable=False),
    sa.Column("written_at", sa.Double, nullable=False),
    # On the clock of the worker that has claimed the row, or 0.
    sa.Column("claimed_until", sa.Double, nullable=False),
    # 1 if the server refused the request, and otherwise 0.
    sa.Column("refused", sa.SmallInteger, nullable=False),
    # A `Refusal`, which any database can hold as bytes, whatever its character set.
    sa.Column("refusal", sa.LargeBinary),
    sa.Index("perdure_outbox_in_order", "outbox", "refused", "id"),
    # Otherwise SQLite would reuse the id of a deleted row, and a slow relay could delete the new row.
    sqlite_autoincrement=True,
)


# Which owners' workers are relaying each outbox. A row does not say whose it is, so there must be only one.
relays = sa.Table(
    "perdure_outbox_relays",
    metadata,
    sa.Column("outbox", sa.String(64), primary_key=True),
    sa.Column("owner", sa.String(32), primary_key=True),
    # On the worker's clock.
    sa.Column("seen_at", sa.Double, nullable=False),
)

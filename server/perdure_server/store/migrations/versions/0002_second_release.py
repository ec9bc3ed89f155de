"""The changes since the first release."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001.2"


def upgrade() -> None:
    op.add_column("perdure_signals", sa.Column("refusal", sa.LargeBinary))
    op.add_column("perdure_payloads", sa.Column("hints", sa.Text))
    op.add_column("perdure_context", sa.Column("hints", sa.Text))

    has_parent = sa.text("parent IS NOT NULL")
    op.create_index(
        "perdure_stages_by_parent",
        "perdure_stages",
        ["run_id", "parent", "position"],
        sqlite_where=has_parent,
        postgresql_where=has_parent,
    )

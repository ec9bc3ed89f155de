"""The changes since the first release."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001.2"

Key = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def _where(condition: str) -> dict[str, Any]:
    return {"sqlite_where": sa.text(condition), "postgresql_where": sa.text(condition)}


def upgrade() -> None:
    op.add_column("perdure_signals", sa.Column("refusal", sa.LargeBinary))
    op.add_column("perdure_payloads", sa.Column("hints", sa.Text))
    op.add_column("perdure_context", sa.Column("hints", sa.Text))
    op.add_column("perdure_attempts", sa.Column("tag", sa.Text))
    op.add_column("perdure_logs", sa.Column("lineage", Key, nullable=False, server_default=""))

    op.create_index(
        "perdure_stages_by_parent",
        "perdure_stages",
        ["run_id", "parent", "position"],
        **_where("parent IS NOT NULL"),
    )
    op.add_column("perdure_masks", sa.Column("source_id", Key))
    op.create_index(
        "perdure_masks_by_source", "perdure_masks", ["source_id"], **_where("source_id IS NOT NULL")
    )
    op.create_index(
        "perdure_stages_by_version", "perdure_stages", ["run_id", "version"], **_where("position >= 64")
    )
    _rename_gates()
    _extend_signals()
    _add_operations()
    _add_cleanups()
    _split_schedules()


def _rename_gates() -> None:
    op.drop_index("perdure_gates_due", "perdure_gates")
    op.rename_table("perdure_gates", "perdure_limiters")
    op.create_index("perdure_limiters_due", "perdure_limiters", ["due_at", "app", "name"])
    op.alter_column("perdure_stages", "gate", new_column_name="limiter")


def _extend_signals() -> None:
    op.add_column("perdure_signals", sa.Column("spent_at", sa.Double))
    op.add_column("perdure_signals", sa.Column("version", sa.BigInteger, nullable=False, server_default="0"))
    op.create_index("perdure_signals_by_version", "perdure_signals", ["run_id", "version"])
    for name, has_id in (("perdure_signals_spent", "NOT NULL"), ("perdure_signals_spent_unnamed", "NULL")):
        op.create_index(
            name, "perdure_signals", ["spent_at"], **_where(f"spent_at IS NOT NULL AND id IS {has_id}")
        )


def _add_operations() -> None:
    op.add_column("perdure_runs", sa.Column("operation", Key))
    op.add_column("perdure_runs", sa.Column("busy_until", sa.Double, nullable=False, server_default="0"))
    op.create_index(
        "perdure_runs_by_operation", "perdure_runs", ["operation"], **_where("operation IS NOT NULL")
    )
    op.create_table(
        "perdure_operations",
        sa.Column("id", Key, primary_key=True),
        sa.Column("committed", sa.Boolean, nullable=False),
        sa.Column("changed_at", sa.Double, nullable=False),
    )
    op.create_table(
        "perdure_pieces",
        sa.Column("operation", Key, primary_key=True),
        sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("writes", sa.LargeBinary, nullable=False),
    )


def _add_cleanups() -> None:
    op.create_table(
        "perdure_cleanups",
        sa.Column("run_id", Key, primary_key=True),
        sa.Column("position", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("from_position", sa.Integer, nullable=False),
        sa.Column("to_position", sa.Integer, nullable=False),
        sa.Column("before_id", Key, nullable=False),
        sa.Column("lineage", Key, nullable=False),
        sa.Column("marked_at", sa.Double, nullable=False),
    )
    op.create_index("perdure_cleanups_by_age", "perdure_cleanups", ["marked_at"])


def _split_schedules() -> None:
    """The table is made anew, since an old SQLite can't drop a column."""
    op.create_table(
        "perdure_schedule_pipelines",
        sa.Column("app", Key, primary_key=True),
        sa.Column("name", Key, primary_key=True),
        sa.Column("pipeline", sa.LargeBinary, nullable=False),
    )
    op.execute("INSERT INTO perdure_schedule_pipelines SELECT app, name, pipeline FROM perdure_schedules")

    # A stage costs 2,048 to start, and its definition takes at least 8 bytes.
    op.execute(
        "CREATE TABLE perdure_former_schedules AS SELECT app, name, pipeline_name, timing, anchor, paused, "
        "next_at, queued_count, CAST(length(pipeline) AS BIGINT) * 256 AS pipeline_cost FROM perdure_schedules"
    )
    op.drop_table("perdure_schedules")
    op.create_table(
        "perdure_schedules",
        sa.Column("app", Key, primary_key=True),
        sa.Column("name", Key, primary_key=True),
        sa.Column("pipeline_name", sa.Text, nullable=False),
        sa.Column("timing", sa.LargeBinary, nullable=False),
        sa.Column("anchor", sa.Double, nullable=False),
        sa.Column("paused", sa.Boolean, nullable=False),
        sa.Column("next_at", sa.Double),
        sa.Column("queued_count", sa.Integer, nullable=False),
        sa.Column("pipeline_cost", sa.BigInteger, nullable=False),
        sa.Column("version", sa.BigInteger, nullable=False),
    )
    op.execute("INSERT INTO perdure_schedules SELECT former.*, 0 FROM perdure_former_schedules former")
    op.drop_table("perdure_former_schedules")
    op.create_index(
        "perdure_schedules_due", "perdure_schedules", ["next_at"], **_where("next_at IS NOT NULL")
    )
    op.create_index(
        "perdure_schedules_queued", "perdure_schedules", ["app", "name"], **_where("queued_count > 0")
    )

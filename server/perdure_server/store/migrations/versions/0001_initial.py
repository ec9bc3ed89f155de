"""The initial schema."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001.2"
down_revision = None

Key = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def _where(condition: str) -> dict[str, Any]:
    return {"sqlite_where": sa.text(condition), "postgresql_where": sa.text(condition)}


def upgrade() -> None:
    op.create_table(
        "perdure_runs",
        sa.Column("id", Key, primary_key=True),
        sa.Column("app", Key, nullable=False),
        sa.Column("name", Key, nullable=False),
        sa.Column("idempotency_key", Key),
        sa.Column("schedule", Key),
        sa.Column("status", Key, nullable=False),
        sa.Column("version", sa.BigInteger, nullable=False),
        sa.Column("ended_at", sa.Double),
        sa.Column("failed_handler", Key),
        sa.Column("failed_code", Key),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("labels", sa.Text, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_index(
        "perdure_runs_by_key",
        "perdure_runs",
        ["app", "idempotency_key"],
        unique=True,
        **_where("idempotency_key IS NOT NULL"),
    )
    op.create_index("perdure_runs_by_name", "perdure_runs", ["app", "name", "status", "id"])
    op.create_index(
        "perdure_runs_by_schedule",
        "perdure_runs",
        ["app", "schedule", "status", "id"],
        **_where("schedule IS NOT NULL"),
    )
    op.create_index("perdure_runs_by_status", "perdure_runs", ["app", "status", "id"])
    op.create_index(
        "perdure_runs_ended", "perdure_runs", ["ended_at", "app", "status"], **_where("ended_at IS NOT NULL")
    )
    op.create_index(
        "perdure_runs_by_failure",
        "perdure_runs",
        ["app", "failed_handler", "failed_code", "id", "ended_at"],
        **_where("failed_code IS NOT NULL"),
    )

    op.create_table(
        "perdure_stages",
        sa.Column("run_id", Key, primary_key=True),
        sa.Column("position", sa.Integer, primary_key=True),
        sa.Column("app", Key, nullable=False),
        sa.Column("version", sa.BigInteger, nullable=False),
        sa.Column("name", Key, nullable=False),
        sa.Column("parent", sa.Integer),
        sa.Column("handler", Key, nullable=False),
        sa.Column("priority", sa.Integer, nullable=False),
        sa.Column("status", Key, nullable=False),
        sa.Column("gate", Key, nullable=False),
        sa.Column("ready_at", sa.Double),
        sa.Column("queued_at", sa.Double),
        sa.Column("due_at", sa.Double),
        sa.Column("settled", sa.Boolean, nullable=False),
        sa.Column("removed", sa.Boolean, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("spec", sa.LargeBinary, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_index("perdure_stages_due", "perdure_stages", ["due_at"], **_where("due_at IS NOT NULL"))
    op.create_index(
        "perdure_stages_needing_a_person",
        "perdure_stages",
        ["app", "status", "run_id"],
        **_where("status IN ('STALLED', 'WAITING_FOR_APPROVAL')"),
    )
    op.create_index(
        "perdure_stages_queued",
        "perdure_stages",
        ["app", "handler", "gate", sa.text("priority DESC"), "queued_at", "run_id", "position"],
        **_where("queued_at IS NOT NULL"),
    )
    op.create_index(
        "perdure_stages_ready",
        "perdure_stages",
        ["app", "gate", "handler", "ready_at"],
        **_where("ready_at IS NOT NULL"),
    )

    op.create_table(
        "perdure_payloads",
        sa.Column("run_id", Key, primary_key=True),
        sa.Column("position", sa.Integer, primary_key=True),
        sa.Column("kind", sa.Integer, primary_key=True),
        sa.Column("json", sa.Text, nullable=False),
    )

    op.create_table(
        "perdure_attempts",
        sa.Column("run_id", Key, primary_key=True),
        sa.Column("position", sa.Integer, primary_key=True),
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("worker_id", sa.Text, nullable=False),
        sa.Column("ready_at", sa.Double, nullable=False),
        sa.Column("started_at", sa.Double, nullable=False),
        sa.Column("ended_at", sa.Double, nullable=False),
        sa.Column("outcome", sa.Text, nullable=False),
        sa.Column("error", sa.LargeBinary),
        sa.Column("result_digest", sa.Text),
        sa.Column("complaint", sa.Text),
        sqlite_with_rowid=False,
    )

    op.create_table(
        "perdure_signals",
        sa.Column("run_id", Key, primary_key=True),
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("name", Key, nullable=False),
        sa.Column("size", sa.Integer, nullable=False),
        sa.Column("id", Key),
        sa.Column("sent_at", sa.Double, nullable=False),
        sa.Column("unread", sa.Boolean, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_index(
        "perdure_signals_by_id", "perdure_signals", ["run_id", "name", "id"], **_where("id IS NOT NULL")
    )
    op.create_index("perdure_signals_unread", "perdure_signals", ["run_id", "number"], **_where("unread"))

    op.create_table(
        "perdure_context",
        sa.Column("run_id", Key, primary_key=True),
        sa.Column("key", Key, primary_key=True),
        sa.Column("secret", sa.Boolean, nullable=False),
        sa.Column("json", sa.Text),
    )

    op.create_table(
        "perdure_masks",
        sa.Column("run_id", Key, primary_key=True),
        sa.Column("digest", Key, primary_key=True),
        sa.Column("secret", sa.LargeBinary, nullable=False),
    )

    op.create_table(
        "perdure_logs",
        sa.Column("app", Key, primary_key=True),
        sa.Column("run_id", Key, primary_key=True),
        sa.Column("id", Key, primary_key=True),
        sa.Column("position", sa.Integer, nullable=False),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("time", sa.Double, nullable=False),
        sa.Column("level", sa.Integer, nullable=False),
        sa.Column("labels", sa.Text, nullable=False),
        sa.Column("message", sa.LargeBinary, nullable=False),
    )
    op.create_index("perdure_logs_by_stage", "perdure_logs", ["run_id", "position", "id"])

    op.create_table(
        "perdure_labels",
        sa.Column("app", Key, primary_key=True),
        sa.Column("kind", Key, primary_key=True),
        sa.Column("key", Key, primary_key=True),
        sa.Column("value", Key, primary_key=True),
        sa.Column("owner_id", Key, primary_key=True),
        sqlite_with_rowid=False,
    )

    op.create_table(
        "perdure_receipts",
        sa.Column("app", Key, primary_key=True),
        sa.Column("request_id", Key, primary_key=True),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("answer", sa.LargeBinary, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_index("perdure_receipts_by_age", "perdure_receipts", ["created_at"])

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
        sa.Column("pipeline", sa.LargeBinary, nullable=False),
    )
    op.create_index(
        "perdure_schedules_due", "perdure_schedules", ["next_at"], **_where("next_at IS NOT NULL")
    )
    op.create_index(
        "perdure_schedules_queued", "perdure_schedules", ["app", "name"], **_where("queued_count > 0")
    )

    op.create_table(
        "perdure_ticks",
        sa.Column("app", Key, primary_key=True),
        sa.Column("schedule", Key, primary_key=True),
        sa.Column("scheduled_for", sa.Double, primary_key=True),
        sa.Column("trigger_id", Key, primary_key=True),
        sa.Column("outcome", sa.Text, nullable=False),
        sa.Column("backfilled", sa.Boolean, nullable=False),
        sa.Column("run_id", Key),
        sa.Column("reason", sa.Text),
        sa.Column("recorded_at", sa.Double, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_index("perdure_ticks_by_age", "perdure_ticks", ["recorded_at"], **_where("outcome != 'QUEUED'"))
    op.create_index(
        "perdure_ticks_queued",
        "perdure_ticks",
        ["app", "schedule", "scheduled_for"],
        **_where("outcome = 'QUEUED'"),
    )

    op.create_table(
        "perdure_policies",
        sa.Column("app", Key, primary_key=True),
        sa.Column("name", Key, primary_key=True),
        sa.Column("definition", sa.LargeBinary, nullable=False),
    )

    op.create_table(
        "perdure_gates",
        sa.Column("app", Key, primary_key=True),
        sa.Column("name", Key, primary_key=True),
        sa.Column("due_at", sa.Double, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
    )
    op.create_index("perdure_gates_due", "perdure_gates", ["due_at"])

    op.create_table(
        "perdure_keys",
        sa.Column("id", Key, primary_key=True),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("app", Key, nullable=False),
        sa.Column("role", sa.Text, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("revoked_at", sa.Double),
    )

    op.create_table(
        "perdure_rosters",
        sa.Column("app", Key, primary_key=True),
        sa.Column("server", Key, primary_key=True),
        sa.Column("expires_at", sa.Double, nullable=False),
        sa.Column("workers", sa.Text, nullable=False),
    )

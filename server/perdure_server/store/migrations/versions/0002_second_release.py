"""The changes since the first release."""

import secrets
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001.2"

Key = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")

_RELEASED_TABLES = (
    "runs", "stages", "payloads", "attempts", "signals", "context", "masks",
    "logs", "labels", "receipts", "schedules", "ticks", "policies", "keys", "rosters",
)  # fmt: skip
_NEW_TABLES = (
    "schedules", "schedule_pipelines", "operations", "pieces", "cleanups", "policy_changes",
    "joined_starts", "admission_queues", "watches", "entities", "chunks", "webhooks", "deliveries", "signing_key",
    "encryption", "blobs", "blob_references", "sessions", "offered_handlers",
)  # fmt: skip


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
    _add_policy_changes()
    _split_schedules()
    _add_routes()
    for table in ("perdure_runs", "perdure_stages", "perdure_limiters"):
        op.add_column(table, sa.Column("format", sa.Integer, nullable=False, server_default="1"))
    for column in ("input", "output", "first_attempt"):
        op.add_column("perdure_stages", sa.Column(column, sa.Text))
    _add_keys()
    _add_causes()
    _add_calls()
    _add_entities()
    _add_streams()
    _add_web()
    _add_encryption()
    _add_blobs()
    if op.get_bind().dialect.name == "postgresql":
        _copy_privileges()
        _shut_out_released_servers()


def _copy_privileges() -> None:
    """Give the new tables the owner and the grants of the table of runs, since servers may use another role."""
    runs = "FROM pg_class WHERE oid = 'perdure_runs'::regclass"
    connection = op.get_bind()
    owner = connection.scalar(sa.text(f"SELECT relowner::regrole::text {runs}"))
    grants = connection.execute(
        sa.text(
            "SELECT privilege_type, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END "
            f"FROM aclexplode((SELECT relacl {runs}))"
        )
    ).all()
    for table in _NEW_TABLES:
        connection.exec_driver_sql(f"ALTER TABLE perdure_{table} OWNER TO {owner}")
        for privilege, role in grants:
            connection.exec_driver_sql(f"GRANT {privilege} ON perdure_{table} TO {role}")


def _shut_out_released_servers() -> None:
    """Add triggers that refuse all writes from first-release servers, in case the check for those missed one.

    The triggers recognise such a server because it sets `idle_in_transaction_session_timeout` to 20s in each
    transaction, and does not set `perdure.checks_schema`.
    """
    op.execute(
        "CREATE OR REPLACE FUNCTION perdure_refuse_write() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
        "RAISE 'a later release of Perdure has migrated this database; upgrade this server' "
        "USING ERRCODE = 'object_not_in_prerequisite_state'; END $$"
    )
    for table in _RELEASED_TABLES:
        op.execute(
            f"CREATE TRIGGER perdure_refuse_write BEFORE INSERT OR UPDATE OR DELETE ON perdure_{table} "
            "FOR EACH STATEMENT WHEN (current_setting('idle_in_transaction_session_timeout') = '20s' "
            "AND current_setting('perdure.checks_schema', true) IS DISTINCT FROM 'on') "
            "EXECUTE FUNCTION perdure_refuse_write()"
        )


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


def _add_policy_changes() -> None:
    op.create_table(
        "perdure_policy_changes",
        sa.Column("app", Key, primary_key=True),
        sa.Column("name", Key, primary_key=True),
        sa.Column("changed_at", sa.Double, nullable=False),
    )


def _split_schedules() -> None:
    """Move the schedules' pipelines to their own table, and rebuild the old one: an old SQLite can't drop a column."""
    op.create_table(
        "perdure_schedule_pipelines",
        sa.Column("app", Key, primary_key=True),
        sa.Column("name", Key, primary_key=True),
        sa.Column("pipeline", sa.LargeBinary, nullable=False),
    )
    op.execute("INSERT INTO perdure_schedule_pipelines SELECT app, name, pipeline FROM perdure_schedules")

    # Estimate the cost of starting each pipeline from its size. A stage costs 2,048 and its definition takes at least 8
    # bytes, which gives 256 for each byte.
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


def _add_keys() -> None:
    for column in (
        sa.Column("key", Key),
        sa.Column("queue", Key),
        sa.Column("ticket", sa.BigInteger),
        sa.Column("follow_up_at", sa.Double),
    ):
        op.add_column("perdure_runs", column)
    for name, columns, condition in (
        ("by_business_key", ["app", "key", "status", "id"], "key IS NOT NULL"),
        ("queued", ["app", "queue", "ticket"], "queue IS NOT NULL"),
        ("to_follow_up", ["follow_up_at"], "follow_up_at IS NOT NULL"),
    ):
        op.create_index(f"perdure_runs_{name}", "perdure_runs", columns, **_where(condition))

    op.create_table(
        "perdure_joined_starts",
        sa.Column("run_id", Key, primary_key=True),
        sa.Column("idempotency_key", Key, primary_key=True),
        sa.Column("app", Key, nullable=False),
        sa.Column("fingerprint", sa.Text, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_index("perdure_joined_starts_by_key", "perdure_joined_starts", ["app", "idempotency_key"])

    op.create_table(
        "perdure_admission_queues",
        sa.Column("app", Key, primary_key=True),
        sa.Column("name", Key, primary_key=True),
        sa.Column("held", sa.Integer, nullable=False),
        sa.Column("waiting", sa.Integer, nullable=False),
        sa.Column("last_ticket", sa.BigInteger, nullable=False),
        sa.Column("is_due", sa.Boolean, nullable=False),
        sa.Column("holder", Key),
        sa.Column("holder_ticket", sa.BigInteger, nullable=False),
        sa.Column("window", Key),
        sa.Column("replaced_to", sa.BigInteger, nullable=False),
        sa.Column("cancelled_to", sa.BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_index(
        "perdure_admission_queues_due", "perdure_admission_queues", ["app", "name"], **_where("is_due")
    )


def _add_causes() -> None:
    runs, added = "perdure_runs", ("failed_step", "failed_type", "failed_place")
    for name in added:
        op.add_column(runs, sa.Column(name, Key))
    op.drop_index(f"{runs}_by_failure", runs)
    columns = ["app", "failed_handler", "failed_code", "id", "ended_at", *added]
    op.create_index(f"{runs}_by_failure", runs, columns, **_where("failed_code IS NOT NULL"))


def _add_calls() -> None:
    op.add_column("perdure_signals", sa.Column("call", sa.Text))
    op.add_column(
        "perdure_signals", sa.Column("came_with_start", sa.Boolean, nullable=False, server_default=sa.false())
    )
    op.create_index(
        "perdure_signals_open_calls", "perdure_signals", ["run_id", "number"], **_where("call = 'OPEN'")
    )
    op.create_table(
        "perdure_watches",
        sa.Column("target_id", Key, primary_key=True),
        sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("run_id", Key, primary_key=True),
        sa.Column("position", sa.Integer, primary_key=True, autoincrement=False),
        sqlite_with_rowid=False,
    )


def _add_entities() -> None:
    op.create_table(
        "perdure_entities",
        sa.Column("app", Key, primary_key=True),
        sa.Column("name", Key, primary_key=True),
        sa.Column("key", Key, primary_key=True),
        sa.Column("state_id", Key, nullable=False),
        sa.Column("state_size", sa.Integer, nullable=False),
        sa.Column("last_call", Key, nullable=False),
        sa.Column("updated_at", sa.Double),
        sa.Column("idle_ttl", sa.Double),
        sa.Column("expires_at", sa.Double),
        sqlite_with_rowid=False,
    )
    op.create_index("perdure_entities_by_state", "perdure_entities", ["state_id"])
    op.create_index(
        "perdure_entities_expiring", "perdure_entities", ["expires_at"], **_where("expires_at IS NOT NULL")
    )


def _add_routes() -> None:
    stages = "perdure_stages"
    op.add_column(stages, sa.Column("route", Key, nullable=False, server_default=""))
    op.add_column(stages, sa.Column("workflow_version", sa.Integer))
    op.execute(f"UPDATE {stages} SET route = handler WHERE status = 'READY'")
    # Only workflows are ever SUSPENDED or STALLED, so those stages tell which handlers are workflows.
    op.execute(
        f"UPDATE {stages} SET workflow_version = 1 "
        "WHERE status IN ('SUSPENDED', 'STALLED', 'READY', 'RUNNING', 'RETRY_SCHEDULED') "
        f"AND (app, handler) IN (SELECT app, handler FROM {stages} WHERE status IN ('SUSPENDED', 'STALLED'))"
    )

    op.drop_index("perdure_stages_queued", stages)
    op.drop_index("perdure_stages_ready", stages)
    op.create_index(
        "perdure_stages_queued",
        stages,
        ["app", "route", "limiter", sa.text("priority DESC"), "queued_at", "run_id", "position"],
        **_where("queued_at IS NOT NULL"),
    )
    is_ready = "ready_at IS NOT NULL"
    op.create_index(
        "perdure_stages_ready", stages, ["app", "limiter", "route", "ready_at"], **_where(is_ready)
    )
    op.create_index(
        "perdure_stages_routed", stages, ["app", "route"], **_where(f"{is_ready} AND route < ' '")
    )


def _add_streams() -> None:
    op.create_table(
        "perdure_chunks",
        sa.Column("run_id", Key, primary_key=True),
        sa.Column("stream", Key, primary_key=True),
        sa.Column("offset", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("stage", Key, nullable=False),
        sa.Column("time", sa.Double, nullable=False),
        sa.Column("json", sa.Text, nullable=False),
    )
    op.create_index("perdure_chunks_by_stage", "perdure_chunks", ["run_id", "stream", "stage", "offset"])


def _add_web() -> None:
    op.create_table(
        "perdure_webhooks",
        sa.Column("app", Key, primary_key=True),
        sa.Column("name", Key, primary_key=True),
        sa.Column("definition", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "perdure_deliveries",
        sa.Column("app", Key, primary_key=True),
        sa.Column("webhook", Key, primary_key=True),
        sa.Column("is_refusal", sa.Boolean, primary_key=True),
        sa.Column("id", Key, primary_key=True),
        sa.Column("record", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "perdure_sessions",
        sa.Column("digest", Key, primary_key=True),
        sa.Column("key_digest", sa.Text, nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
    )
    op.create_index("perdure_sessions_expiring", "perdure_sessions", ["expires_at"])
    op.create_table(
        "perdure_offered_handlers",
        sa.Column("app", Key, primary_key=True),
        sa.Column("name", Key, primary_key=True),
        sa.Column("offered_at", sa.Double, nullable=False),
    )
    op.create_index("perdure_offered_handlers_by_age", "perdure_offered_handlers", ["offered_at"])
    signing_key = op.create_table(
        "perdure_signing_key",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("secret", sa.Text, nullable=False),
    )
    op.bulk_insert(signing_key, [{"id": 1, "secret": secrets.token_hex(32)}])


def _add_encryption() -> None:
    encryption = op.create_table(
        "perdure_encryption",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("key_ids", sa.Text, nullable=False),
        sa.Column("proposed_id", sa.Text),
        sa.Column("objection", sa.Text),
    )
    op.bulk_insert(encryption, [{"id": 1, "key_ids": "none"}])


def _add_blobs() -> None:
    blobs, references, expires = "perdure_blobs", "perdure_blob_references", _where("expires_at IS NOT NULL")
    op.create_table(
        blobs,
        sa.Column("id", Key, primary_key=True),
        sa.Column("app", Key, nullable=False),
        sa.Column("digest", Key, nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("store_id", sa.Text, nullable=False),
        sa.Column("key", sa.Text, nullable=False),
        sa.Column("status", Key, nullable=False),
        sa.Column("expires_at", sa.Double),
    )
    op.create_index(f"{blobs}_by_digest", blobs, ["app", "digest", "status"])
    op.create_index(f"{blobs}_ready", blobs, ["app", "digest"], unique=True, **_where("status = 'READY'"))
    op.create_index(f"{blobs}_expiring", blobs, ["expires_at"], **expires)

    op.create_table(
        references,
        sa.Column("owner_id", Key, primary_key=True),
        sa.Column("position", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("kind", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("app", Key, primary_key=True),
        sa.Column("digest", Key, primary_key=True),
        sa.Column("expires_at", sa.Double),
        sqlite_with_rowid=False,
    )
    op.create_index(f"{references}_by_digest", references, ["app", "digest", "expires_at"])
    op.create_index(f"{references}_expiring", references, ["expires_at"], **expires)

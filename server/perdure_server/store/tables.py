"""The schema. A change here needs the same change in a migration, and a test checks that the two agree.

Times are seconds since 1970. Free text is stored as bytes, because PostgreSQL's `text` type refuses the NUL character.
JSON cannot contain a raw NUL, so JSON is stored as text. A `state` column contains, as JSON, all the fields that no
query looks at, because a column for each field would double the cost of a write. See `row_format.py`.

Each column that may contain what a user wrote, or a digest of that, is marked as encrypted. `bulk.py` encrypts such
columns, and decrypts them in its own reads. Any other query must pass its rows through `bulk.decrypted`.
"""

import secrets
from typing import Any

import sqlalchemy as sa
from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Integer, LargeBinary, Table, Text

metadata = sa.MetaData()

# The type of text that is indexed or sorted. Both databases compare it byte by byte, whatever the locale.
Key = Text().with_variant(Text(collation="C"), "postgresql")

# The index of stages by version covers only positions from this one on, so small runs never write to it.
FIRST_INDEXED_POSITION = 64
NEEDS_A_PERSON = "status IN ('STALLED', 'WAITING_FOR_APPROVAL')"
# The stage waits for a worker, and its route is not plain. See `core/model/route.py`.
HAS_SPECIAL_ROUTE = "ready_at IS NOT NULL AND route < ' '"
IS_OPEN_CALL = "call = 'OPEN'"
# In a list of key ids, this stands for the values that are not encrypted.
UNENCRYPTED = "none"


def _key(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def _required(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, nullable=False)


def _fixed(name: str, kind: Any, *, nullable: bool = False) -> Column[Any]:
    """Return a column that is written when its row is inserted, and that an upsert never changes."""
    return Column(name, kind, nullable=nullable, info={"fixed": True})


def _format() -> Column[Any]:
    """Return the column that says which format the row's `state` is in. The first release's rows take the default."""
    return Column("format", Integer, nullable=False, server_default="1")


def _inline(name: str) -> Column[Any]:
    """Return a column for an inline value: see `inline.py`. An upsert that has NULL for it leaves it as it is."""
    return Column(name, Text, info={"inline": True})


def _encrypted(column: Column[Any]) -> Column[Any]:
    """Mark a column as one that an encrypted database encrypts. See `encryption/cipher.py`."""
    column.info["encrypted"] = True
    return column


def _where(condition: str) -> dict[str, Any]:
    return {"sqlite_where": sa.text(condition), "postgresql_where": sa.text(condition)}


# A server locks a run's row before it changes anything in that run, and raises `version` when it does.
runs = Table(
    "perdure_runs",
    metadata,
    _key("id", Key),
    _fixed("app", Key),
    _fixed("name", Key),
    _fixed("idempotency_key", Key, nullable=True),
    _fixed("schedule", Key, nullable=True),
    _required("status", Key),
    _required("version", BigInteger),
    Column("ended_at", Double),
    Column("failed_handler", Key),
    Column("failed_code", Key),
    Column("operation", Key),
    Column("busy_until", Double, nullable=False, server_default="0"),
    _encrypted(_required("state", Text)),
    _fixed("labels", Text),
    _format(),
    _fixed("key", Key, nullable=True),
    Column("queue", Key),
    Column("ticket", BigInteger),
    Column("follow_up_at", Double),
    Column("failed_step", Key),
    Column("failed_type", Key),
    Column("failed_place", Key),
    Index("perdure_runs_by_business_key", "app", "key", "status", "id", **_where("key IS NOT NULL")),
    Index("perdure_runs_queued", "app", "queue", "ticket", **_where("queue IS NOT NULL")),
    Index("perdure_runs_to_follow_up", "follow_up_at", **_where("follow_up_at IS NOT NULL")),
    Index("perdure_runs_by_operation", "operation", **_where("operation IS NOT NULL")),
    # To list runs newest first, a view reads one range of these indexes for each status, and merges the ranges.
    Index("perdure_runs_by_status", "app", "status", "id"),
    Index("perdure_runs_by_name", "app", "name", "status", "id"),
    Index("perdure_runs_by_schedule", "app", "schedule", "status", "id", **_where("schedule IS NOT NULL")),
    Index("perdure_runs_ended", "ended_at", "app", "status", **_where("ended_at IS NOT NULL")),
    Index(
        "perdure_runs_by_failure",
        "app",
        "failed_handler",
        "failed_code",
        "id",
        "ended_at",
        "failed_step",
        "failed_type",
        "failed_place",
        **_where("failed_code IS NOT NULL"),
    ),
    Index(
        "perdure_runs_by_key", "app", "idempotency_key", unique=True, **_where("idempotency_key IS NOT NULL")
    ),
    sqlite_with_rowid=False,
)

# The workers' queues and the timers are not tables of their own, but partial indexes of this one.
stages = Table(
    "perdure_stages",
    metadata,
    _key("run_id", Key),
    _key("position", Integer),
    _fixed("app", Key),
    # The run's version when this row last changed.
    _required("version", BigInteger),
    _fixed("name", Key),
    _fixed("parent", Integer, nullable=True),
    _fixed("handler", Key),
    _fixed("priority", Integer),
    _required("status", Key),
    _required("limiter", Key),
    Column("ready_at", Double),
    Column("queued_at", Double),
    Column("due_at", Double),
    _required("settled", Boolean),
    _required("removed", Boolean),
    _encrypted(_required("state", Text)),
    _encrypted(_fixed("spec", LargeBinary)),
    Column("route", Key, nullable=False, server_default=""),
    # Set while the stage is an open workflow that has a history.
    Column("workflow_version", Integer),
    _format(),
    _encrypted(_inline("input")),
    _encrypted(_inline("output")),
    _encrypted(_inline("first_attempt")),
    Index("perdure_stages_by_parent", "run_id", "parent", "position", **_where("parent IS NOT NULL")),
    Index("perdure_stages_due", "due_at", **_where("due_at IS NOT NULL")),
    Index("perdure_stages_ready", "app", "limiter", "route", "ready_at", **_where("ready_at IS NOT NULL")),
    Index("perdure_stages_routed", "app", "route", **_where(HAS_SPECIAL_ROUTE)),
    Index(
        "perdure_stages_by_version", "run_id", "version", **_where(f"position >= {FIRST_INDEXED_POSITION}")
    ),
    Index("perdure_stages_needing_a_person", "app", "status", "run_id", **_where(NEEDS_A_PERSON)),
    sqlite_with_rowid=False,
)

Index(
    "perdure_stages_queued",
    stages.c.app,
    stages.c.route,
    stages.c.limiter,
    stages.c.priority.desc(),
    stages.c.queued_at,
    stages.c.run_id,
    stages.c.position,
    **_where("queued_at IS NOT NULL"),
)

# Inputs, outputs and the other kinds of payload, each under its stage's position. For a signal, a call's answer, a
# snapshot of the context or a debounce window's segment, `position` is its own number. An entity's state is here too,
# with its `state_id` as `run_id`. A small input or output is in its stage's row instead.
payloads = Table(
    "perdure_payloads",
    metadata,
    _key("run_id", Key),
    _key("position", Integer),
    _key("kind", Integer),
    _encrypted(_required("json", Text)),
    _encrypted(Column("hints", Text)),
)

# The attempts that have ended. The attempt in progress is the lease in its stage's row, and a first attempt that had no
# error is in that row too.
attempts = Table(
    "perdure_attempts",
    metadata,
    _key("run_id", Key),
    _key("position", Integer),
    _key("number", Integer),
    _required("worker_id", Text),
    _required("ready_at", Double),
    _required("started_at", Double),
    _required("ended_at", Double),
    _required("outcome", Text),
    _encrypted(Column("error", LargeBinary)),
    _encrypted(Column("result_digest", Text)),
    _encrypted(Column("complaint", Text)),
    Column("tag", Text),
    sqlite_with_rowid=False,
)

signals = Table(
    "perdure_signals",
    metadata,
    _key("run_id", Key),
    _key("number", Integer),
    _fixed("name", Key),
    _fixed("size", Integer),
    _fixed("id", Key, nullable=True),
    _fixed("sent_at", Double),
    _required("unread", Boolean),
    # Why a workflow could not read the signal's payload, if so. Such a signal stays unread, and goes to no wait.
    _encrypted(Column("refusal", LargeBinary)),
    Column("spent_at", Double),
    Column("version", BigInteger, nullable=False, server_default="0"),
    # A `CallState` if the signal is a call. Like an inline column, it stays as it is if an upsert has NULL for it.
    _inline("call"),
    Column("came_with_start", Boolean, nullable=False, server_default=sa.false(), info={"fixed": True}),
    Index("perdure_signals_open_calls", "run_id", "number", **_where(IS_OPEN_CALL)),
    Index("perdure_signals_by_version", "run_id", "version"),
    Index("perdure_signals_spent", "spent_at", **_where("spent_at IS NOT NULL AND id IS NOT NULL")),
    Index("perdure_signals_spent_unnamed", "spent_at", **_where("spent_at IS NOT NULL AND id IS NULL")),
    Index("perdure_signals_by_id", "run_id", "name", "id", **_where("id IS NOT NULL")),
    Index("perdure_signals_unread", "run_id", "number", **_where("unread")),
    sqlite_with_rowid=False,
)

context = Table(
    "perdure_context",
    metadata,
    _key("run_id", Key),
    _key("key", Key),
    _required("secret", Boolean),
    # This is NULL for a deleted secret, whose row stays so that the key remains a secret.
    _encrypted(Column("json", Text)),
    _encrypted(Column("hints", Text)),
)

# Every value that has ever been a secret of a run. Views mask all of them.
masks = Table(
    "perdure_masks",
    metadata,
    _key("run_id", Key),
    _key("digest", Key),
    # This is bytes, because a secret must be masked even if a worker sent text that is not valid JSON.
    _encrypted(_fixed("secret", LargeBinary)),
    # If this is set, the row contains no secret itself. It says that the run also masks all the secrets of the run with
    # this id. See `queries/masks.py`.
    _fixed("source_id", Key, nullable=True),
    Index("perdure_masks_by_source", "source_id", **_where("source_id IS NOT NULL")),
)

logs = Table(
    "perdure_logs",
    metadata,
    _key("app", Key),
    # This is empty for a log line that belongs to no run.
    _key("run_id", Key),
    _key("id", Key),
    _fixed("position", Integer),
    _fixed("attempt", Integer),
    _fixed("time", Double),
    _fixed("level", Integer),
    _fixed("labels", Text),
    _encrypted(_fixed("message", LargeBinary)),
    Column("lineage", Key, nullable=False, server_default="", info={"fixed": True}),
    Index("perdure_logs_by_stage", "run_id", "position", "id"),
)

# See `Chunk`.
chunks = Table(
    "perdure_chunks",
    metadata,
    _key("run_id", Key),
    _key("stream", Key),
    _key("offset", BigInteger),
    _fixed("stage", Key),
    _fixed("time", Double),
    _encrypted(_fixed("json", Text)),
    Index("perdure_chunks_by_stage", "run_id", "stream", "stage", "offset"),
)

# An index of runs and log lines by label, which the server maintains itself.
labels = Table(
    "perdure_labels",
    metadata,
    _key("app", Key),
    # If the owner is a run, this is its status. If the owner is a log line, this is "log".
    _key("kind", Key),
    _key("key", Key),
    _key("value", Key),
    _key("owner_id", Key),
    sqlite_with_rowid=False,
)

# The first reply to each request id. A repeat of the request gets the same reply, and changes nothing.
receipts = Table(
    "perdure_receipts",
    metadata,
    _key("app", Key),
    _key("request_id", Key),
    _encrypted(_fixed("digest", Text)),
    _encrypted(_fixed("answer", LargeBinary)),
    _fixed("created_at", Double),
    Index("perdure_receipts_by_age", "created_at"),
    sqlite_with_rowid=False,
)
# The starts that had an idempotency key and used an existing run. A start that creates a run is in that run's row.
joined_starts = Table(
    "perdure_joined_starts",
    metadata,
    _key("run_id", Key),
    _key("idempotency_key", Key),
    _fixed("app", Key),
    _encrypted(_fixed("fingerprint", Text)),
    Index("perdure_joined_starts_by_key", "app", "idempotency_key"),
    sqlite_with_rowid=False,
)

# See `AdmissionQueue`. A server locks a queue's row before it changes which runs have its slots or wait for them.
admission_queues = Table(
    "perdure_admission_queues",
    metadata,
    _key("app", Key),
    _key("name", Key),
    _required("held", Integer),
    _required("waiting", Integer),
    _required("last_ticket", BigInteger),
    _required("is_due", Boolean),
    Column("holder", Key),
    _required("holder_ticket", BigInteger),
    Column("window", Key),
    _required("replaced_to", BigInteger),
    _required("cancelled_to", BigInteger),
    Index("perdure_admission_queues_due", "app", "name", **_where("is_due")),
    sqlite_with_rowid=False,
)

# See `Watch`.
watches = Table(
    "perdure_watches",
    metadata,
    _key("target_id", Key),
    _key("number", Integer),
    _key("run_id", Key),
    _key("position", Integer),
    sqlite_with_rowid=False,
)

# See `Entity`.
entities = Table(
    "perdure_entities",
    metadata,
    _key("app", Key),
    _key("name", Key),
    _key("key", Key),
    _required("state_id", Key),
    _required("state_size", Integer),
    _required("last_call", Key),
    Column("updated_at", Double),
    Column("idle_ttl", Double),
    Column("expires_at", Double),
    Index("perdure_entities_by_state", "state_id"),
    Index("perdure_entities_expiring", "expires_at", **_where("expires_at IS NOT NULL")),
    sqlite_with_rowid=False,
)


schedules = Table(
    "perdure_schedules",
    metadata,
    _key("app", Key),
    _key("name", Key),
    _required("pipeline_name", Text),
    _required("timing", LargeBinary),
    _required("anchor", Double),
    _required("paused", Boolean),
    Column("next_at", Double),
    _required("queued_count", Integer),
    _required("pipeline_cost", BigInteger),
    _required("version", BigInteger),
    Index("perdure_schedules_due", "next_at", **_where("next_at IS NOT NULL")),
    Index("perdure_schedules_queued", "app", "name", **_where("queued_count > 0")),
)

# The pipeline that each schedule starts. It is kept apart, because it can be large and the schedule's own row is
# rewritten at every tick.
schedule_pipelines = Table(
    "perdure_schedule_pipelines",
    metadata,
    _key("app", Key),
    _key("name", Key),
    _encrypted(_required("pipeline", LargeBinary)),
)

# What each tick of a schedule did. A tick that is waiting to start its run has the outcome QUEUED.
ticks = Table(
    "perdure_ticks",
    metadata,
    _key("app", Key),
    _key("schedule", Key),
    _key("scheduled_for", Double),
    _key("trigger_id", Key),
    _required("outcome", Text),
    _required("backfilled", Boolean),
    Column("run_id", Key),
    _encrypted(Column("reason", Text)),
    _required("recorded_at", Double),
    Index("perdure_ticks_queued", "app", "schedule", "scheduled_for", **_where("outcome = 'QUEUED'")),
    Index("perdure_ticks_by_age", "recorded_at", **_where("outcome != 'QUEUED'")),
    sqlite_with_rowid=False,
)

policies = Table(
    "perdure_policies",
    metadata,
    _key("app", Key),
    _key("name", Key),
    _required("definition", LargeBinary),
)

# The policies that were put or deleted, and whose limiters and held stages have yet to be updated.
policy_changes = Table(
    "perdure_policy_changes",
    metadata,
    _key("app", Key),
    _key("name", Key),
    _required("changed_at", Double),
)

# The live state of a policy's limits, with one row for each value of the policy's label.
limiters = Table(
    "perdure_limiters",
    metadata,
    _key("app", Key),
    _key("name", Key),
    _required("due_at", Double),
    _required("state", Text),
    _format(),
    Index("perdure_limiters_due", "due_at", "app", "name"),
)

keys = Table(
    "perdure_keys",
    metadata,
    _key("id", Key),
    _fixed("digest", Text),
    _fixed("app", Key),
    _fixed("role", Text),
    _fixed("name", Text),
    _fixed("created_at", Double),
    Column("revoked_at", Double),
)

# The dashboard's sign-ins. `digest` is that of the browser's cookie, and `key_digest` that of the API key.
sessions = Table(
    "perdure_sessions",
    metadata,
    _key("digest", Key),
    _fixed("key_digest", Text),
    _fixed("expires_at", Double),
    Index("perdure_sessions_expiring", "expires_at"),
)

# A serialized `Webhook`, with its secret.
webhooks = Table(
    "perdure_webhooks",
    metadata,
    _key("app", Key),
    _key("name", Key),
    _encrypted(_required("definition", LargeBinary)),
)

# The latest requests to each webhook, each as a serialized `Delivery`. Refusals are counted apart, so that strangers
# can't push the real deliveries out.
deliveries = Table(
    "perdure_deliveries",
    metadata,
    _key("app", Key),
    _key("webhook", Key),
    _key("is_refusal", Boolean),
    _key("id", Key),
    _encrypted(_fixed("record", LargeBinary)),
)

# One row, with the random key with which servers sign addresses.
signing_key = Table(
    "perdure_signing_key", metadata, _key("id", Integer), _encrypted(_required("secret", Text))
)


@sa.event.listens_for(signing_key, "after_create")
def _add_signing_key(table: Table, connection: sa.Connection, **_: Any) -> None:
    """Fill the table in a database that is made without the migrations."""
    connection.execute(table.insert().values(id=1, secret=secrets.token_hex(32)))


# One row, which says how the database is encrypted. See `encryption/state.py`.
encryption = Table(
    "perdure_encryption",
    metadata,
    _key("id", Integer),
    # The ids of the keys that stored values may have, separated by spaces. New values get the first.
    _required("key_ids", Text),
    # A key to which a rekey is about to switch, and why some running server could not follow.
    Column("proposed_id", Text),
    Column("objection", Text),
)


@sa.event.listens_for(encryption, "after_create")
def _add_encryption_row(table: Table, connection: sa.Connection, **_: Any) -> None:
    connection.execute(table.insert().values(id=1, key_ids=UNENCRYPTED))


# See `queries/blobs.py`.
blobs = Table(
    "perdure_blobs",
    metadata,
    _key("id", Key),
    _fixed("app", Key),
    _fixed("digest", Key),
    _fixed("size", BigInteger),
    _fixed("store_id", Text),
    _encrypted(_fixed("key", Text)),
    _required("status", Key),
    Column("expires_at", Double),
    Index("perdure_blobs_by_digest", "app", "digest", "status"),
    Index("perdure_blobs_ready", "app", "digest", unique=True, **_where("status = 'READY'")),
    Index("perdure_blobs_expiring", "expires_at", **_where("expires_at IS NOT NULL")),
)

# See `queries/blob_references.py`.
blob_references = Table(
    "perdure_blob_references",
    metadata,
    _key("owner_id", Key),
    _key("position", Integer),
    _key("kind", Integer),
    _key("app", Key),
    _key("digest", Key),
    Column("expires_at", Double),
    Index("perdure_blob_references_by_digest", "app", "digest", "expires_at"),
    Index("perdure_blob_references_expiring", "expires_at", **_where("expires_at IS NOT NULL")),
    sqlite_with_rowid=False,
)


# The workers that are connected to each server, so that the other servers on the database can list them too.
rosters = Table(
    "perdure_rosters",
    metadata,
    _key("app", Key),
    _key("server", Key),
    _required("expires_at", Double),
    _required("workers", Text),
)

# When a worker last offered each handler. See `queries/offered_handlers.py`.
offered_handlers = Table(
    "perdure_offered_handlers",
    metadata,
    _key("app", Key),
    _key("name", Key),
    _required("offered_at", Double),
    Index("perdure_offered_handlers_by_age", "offered_at"),
)

# The large operations in progress. Their pieces (groups of writes) are still being stored or, once `committed` is set,
# applied. A piece contains rows in the order of their tables' columns, so a migration that changes a table must first
# apply the pieces of committed operations and delete the rest. See `queries/operations.py`.
operations = Table(
    "perdure_operations",
    metadata,
    _key("id", Key),
    _required("committed", Boolean),
    _required("changed_at", Double),
)

pieces = Table(
    "perdure_pieces",
    metadata,
    _key("operation", Key),
    _key("number", Integer),
    _encrypted(_fixed("writes", LargeBinary)),
)

# Work for the background cleanup: the contents of deleted runs, and the old log lines of workflows that have
# continued as new. See `queries/cleanups.py`.
cleanups = Table(
    "perdure_cleanups",
    metadata,
    _key("run_id", Key),
    _key("position", Integer),
    _fixed("from_position", Integer),
    _required("to_position", Integer),
    _required("before_id", Key),
    _fixed("lineage", Key),
    _required("marked_at", Double),
    Index("perdure_cleanups_by_age", "marked_at"),
)

"""The limits of the protocol: the sizes and counts that the SDK and the server both enforce."""

KIB = 1024
MIB = 1024 * KIB

PAYLOAD_BYTES = 2 * MIB
# A payload and its hints together. A payload of the largest size may still have hints.
HINTED_PAYLOAD_BYTES = PAYLOAD_BYTES + 16 * KIB
PAYLOAD_DEPTH = 100
CONTEXT_BYTES = MIB
HINTED_CONTEXT_BYTES = CONTEXT_BYTES + 16 * KIB
PROGRESS_BYTES = 256 * KIB
REQUEST_BYTES = 32 * MIB
# What the SDK fills a batch with. Proxies have limits of their own, and nginx's default is 1 MiB.
BATCH_BYTES = 512 * KIB
# What a reply may be filled with, which leaves room for framing below gRPC's default of 4 MiB.
REPLY_BYTES = 3 * MIB

# The newest version of the rules by which workflow code runs. Each history records the one that it began with.
WORKFLOW_RULES = 2

STAGES = 100_000
# A workflow that reaches that limit is stopped, and may use this many more stages to compensate.
CLEANUP_STAGES = 1_000
# A workflow that is stopped waits this long for the sleeps of its clean-up. A longer one is taken for a back-off.
CLEANUP_SLEEP_SECONDS = 3600
# In all the runs that one turn of a workflow starts.
STAGES_STARTED_BY_TURN = 110_000
# What a run's stages may take in a server's memory: 1 KiB each, with their definitions and errors.
RUN_BYTES = 192 * MIB
SCHEDULED_PIPELINE_BYTES = 8 * MIB
UNREAD_SIGNALS = 100_000
PATCHES = 250
UNMATCHED_NAMES = 4096
TURNS_SHOWN = 12
NAME_LENGTH = 255
# It is in every index, beside the other names.
APP_NAME_LENGTH = 64
LABELS = 64
LONGEST_SECONDS = 100 * 365.25 * 86400

STARTS_PER_CALL = 1_000
LEASES_PER_CALL = 10_000
# So that their verdicts fit in a reply beside the largest task.
RESULTS_WITH_LEASE = 1_000
HANDLERS_PER_WORKER = 1_000
POLICIES = 200
CONCURRENCY = 10_000

LOG_LINES = 10_000
LOG_LINE_BYTES = 16 * KIB
COMMENT_BYTES = 8 * KIB
ERROR_MESSAGE_BYTES = 8 * KIB
ERROR_DETAILS_BYTES = 8 * KIB
TRACEBACK_BYTES = 16 * KIB
# In an exported history, these stand for secret numbers, so that typed code can still read them.
NUMBER_PLACEHOLDERS = range(987_650_000, 987_660_000)

"""The limits of the protocol: the sizes and counts that the SDK and the server both enforce."""

KIB = 1024
MIB = 1024 * KIB

PAYLOAD_BYTES = 2 * MIB
# For a payload and its hints together. The margin lets a payload of the largest size still have hints.
HINTED_PAYLOAD_BYTES = PAYLOAD_BYTES + 16 * KIB
PAYLOAD_DEPTH = 100
BLOB_BYTES = 5 * 1024 * MIB
BLOB_PART_BYTES = MIB
BLOB_HOLD_SECONDS = 30 * 86400
CONTEXT_BYTES = MIB
HINTED_CONTEXT_BYTES = CONTEXT_BYTES + 16 * KIB
PROGRESS_BYTES = 256 * KIB
REQUEST_BYTES = 32 * MIB
# The SDK fills a batch up to this size. Proxies have limits of their own, and nginx's default is 1 MiB.
BATCH_BYTES = 512 * KIB
# The server fills a reply up to this size, which leaves room for framing below gRPC's default of 4 MiB.
REPLY_BYTES = 3 * MIB

# The newest version of the workflow rules, which are how the SDK runs workflow code. Each history records the version
# that it began with, and is always replayed under that version. Version 1 is that of the first release.
WORKFLOW_RULES = 2

STAGES = 100_000
# A workflow that reaches STAGES is stopped, and may use this many more stages to compensate.
CLEANUP_STAGES = 1_000
# When a workflow's main function ends while another of its tasks is sleeping in clean-up code, the sleep is
# waited for only if it ends within this time. A longer sleep is assumed to be the back-off of a retry loop,
# and is cancelled.
CLEANUP_SLEEP_SECONDS = 3600
# The total number of stages in all the runs that one turn of a workflow starts.
STAGES_STARTED_BY_TURN = 110_000
# The server memory that one run's stages may take. A stage counts as 1 KiB, plus its definition and errors.
RUN_BYTES = 192 * MIB
SCHEDULED_PIPELINE_BYTES = 8 * MIB
UNREAD_SIGNALS = 100_000
UNANSWERED_CALLS = 100_000
# How many names one wait for a signal may have.
SIGNAL_NAMES = 64
# How many runs may wait for their turn behind one key.
RUNS_BEHIND_KEY = 100_000
# For an entity's state and a call's input together, which must fit in one reply.
STATE_AND_INPUT_BYTES = 3 * MIB
# The waiting calls of an entity that one turn may run ahead, and the size of each one's result.
EARLY_CALLS, EARLY_RESULT_BYTES = 50, 256 * KIB
PATCHES = 250
# How many checksums of field names a workflow may store, in order to detect renamed fields on replay.
UNMATCHED_NAMES = 4096
# How many of a workflow's turns are kept as its attempts, for views.
TURNS_SHOWN = 12
NAME_LENGTH = 255
# An application's name has a lower limit, because it is part of every database index, beside other names.
APP_NAME_LENGTH = 64
LABELS = 64
LONGEST_SECONDS = 100 * 365.25 * 86400

STARTS_PER_CALL = 1_000
KEYS_PER_CHECK = 1_000
LEASES_PER_CALL = 10_000
# How many results a worker may send in a call that also asks for tasks. The server's answers to the results
# must fit in one reply beside the largest task.
RESULTS_WITH_LEASE = 1_000
HANDLERS_PER_WORKER = 1_000
POLICIES = WEBHOOKS = 200
CONCURRENCY = 10_000

DEFAULT_STREAM = "output"
CHUNK_BYTES = 256 * KIB
# For all the chunks of one attempt of a handler.
CHUNKS, STREAMED_BYTES = 1_000_000, 256 * MIB
LOG_LINES = 10_000
LOG_LINE_BYTES = 16 * KIB
COMMENT_BYTES = 8 * KIB
EXAMPLE_BYTES = KIB
ERROR_MESSAGE_BYTES = 8 * KIB
ERROR_DETAILS_BYTES = 8 * KIB
TRACEBACK_BYTES = 16 * KIB
# In an exported history, secret numbers are replaced by these numbers, so that typed code can still read them.
NUMBER_PLACEHOLDERS = range(987_650_000, 987_660_000)

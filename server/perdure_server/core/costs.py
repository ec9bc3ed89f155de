"""The units in which the core counts its work, so that the engine can bound each transaction."""

# The unit is one byte of payload. A changed stage, or a log line, costs as many bytes as would take the same time
# to write.
STAGE_COST, LINE_COST = 2048, 384
CHUNK_COST = 192
# The cost of visiting a stage without changing it.
VISIT_COST = 256


class CostLimitExceeded(Exception):
    """A decision has cost more than `DecisionContext.max_cost`.

    The decision was interrupted midway, so the caller must discard its in-memory copy of the run.
    """

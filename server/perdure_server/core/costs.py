"""The units in which the core counts its work, so that the engine can bound each transaction."""

# Costs are in bytes of payload. A stage or a log line counts as the bytes that take as long to decide and write.
STAGE_COST, LINE_COST = 2048, 384
# Of going over a stage without changing it.
VISIT_COST = 256


class CostLimitExceeded(Exception):
    """A decision has cost more than it was allowed. It is half made, so its run in memory is of no more use."""

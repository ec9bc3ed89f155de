"""The rules of durable execution, as functions that change a run in memory.

The core does no I/O, reads no clock and uses no global randomness. One call into it is a *decision*. The caller
passes a `DecisionContext`, which supplies the time and the random numbers, and collects the changes to write.

The scripts in `tests/unit/core/scenarios/` show these rules at work.
"""

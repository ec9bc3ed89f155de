"""The records that the core's rules work on. They contain everything about a run except its payloads."""

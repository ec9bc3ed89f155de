"""The records that the core's rules work on. They hold everything about a run except its payloads."""

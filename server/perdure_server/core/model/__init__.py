"""The records that the rules work on. They hold everything about a run except its payloads."""

"""Runs workflow code deterministically: a history goes in, and steps come out. There is no I/O here.

Start with `instance.py`, which feeds a history to the code. `api.py` is `perdure.workflow`, which the code calls.

- `event_loop/` is an asyncio loop that always runs the code in the same order.
- `steps/` turns what the code awaits into steps.
- `history/` checks that the code still fits its history.
- `failures/` tracks the code's errors, and whether it compensated for them.
- `determinism/` catches code that reads the clock or does I/O.
- `handles.py` reaches other runs and entities.
- `main.py` calls the code, and `ending.py` decides when and how the code has ended.
"""

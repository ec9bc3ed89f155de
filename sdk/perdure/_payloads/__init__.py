"""How a value becomes JSON and hints, and the same value again. `perdure._payloads.codec` is the way in.

The sender describes the value (`describing`) as shapes, whose text is the hints (`shapes`), and writes its
JSON (`writing`). The reader has pydantic validate the JSON, and then restores what the hints add
(`restoring`), as far as its annotation allows (`annotations`, `matching`). Where that might not give the same
value, the sender first reads its own payload and compares the two (`trials`, `comparing`). `packing` puts
these steps together.
"""

"""Converts a value to JSON and back, so that a typed reader gets exactly the value that was sent.

JSON can't say everything, such as which member of a union a value is, or its time zone. Such facts travel beside
the JSON as hints. A value that still would not arrive unchanged is refused, with the path of the part at fault.

Other packages convert values only through `codec`, and `blob` has the public `Blob`. `packing` joins the parts:

- `encode/` describes a value as `shapes`, whose text is the hints, and writes its JSON. If the value might not
  arrive unchanged, the sender first reads its own payload back and compares the two (`comparing`).
- `decode/` takes what pydantic made of the JSON and restores what the hints add, as far as the reader's annotation
  allows (`annotations`).
"""

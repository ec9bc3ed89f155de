"""Makes an example of a type's JSON from its schema, to show a person what to type."""

import json
from typing import Any

from perdure._shared import limits

_DEEPEST = 4
_OF_TYPE = {"string": "", "integer": 0, "number": 0.0, "boolean": False}
_OF_FORMAT = {
    "date-time": "2030-01-31T12:00:00Z",
    "date": "2030-01-31",
    "time": "12:00:00",
    "duration": "PT1H",
    "uuid": "00000000-0000-0000-0000-000000000000",
}


def example_json(schema: dict[str, Any]) -> str:
    """Return the most deeply nested example that fits the limit, or "" if the schema allows any value."""
    best = ""
    # Each level is tried only if the last one fitted, since a recursive type's example grows exponentially.
    for depth in range(1, _DEEPEST + 1) if schema else ():
        if len(text := json.dumps(_example(schema, schema.get("$defs", {}), depth))) > limits.EXAMPLE_BYTES:
            break
        best = text
    return best


def _example(schema: dict[str, Any], definitions: dict[str, Any], depth: int) -> Any:
    """Return a value of the schema's shape. Defaults are not used, since one might be a secret."""
    if "$ref" in schema:
        schema = definitions.get(schema["$ref"].rpartition("/")[2], {})
    if choices := schema.get("enum", [schema["const"]] if "const" in schema else []):
        return choices[0]
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return _example(options[0], definitions, depth)

    if schema.get("type") == "object":
        fields = schema.get("properties", {}) if depth else {}
        return {name: _example(each, definitions, depth - 1) for name, each in fields.items()}
    if schema.get("type") == "array":
        items = schema.get("prefixItems") or filter(None, [schema.get("items")])
        return [_example(each, definitions, depth - 1) for each in items] if depth else []
    return _OF_FORMAT.get(schema.get("format", ""), _OF_TYPE.get(schema.get("type", "")))

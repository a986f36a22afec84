"""Narrows a JSON schema to short values, so that even a model that never closes one reaches the end."""

import math
from typing import Any

JsonSchema = dict[str, Any]

_CHARACTERS, _PATTERNED_CHARACTERS, _ITEMS, _SPAN = 16, 64, 2, 999
_COMBINING = frozenset({"$ref", "anyOf", "oneOf", "allOf"})


def brief(schema: Any) -> Any:
    """Whatever fits the result fits `schema`. Perhaps nothing does, as when a pattern needs a long string."""
    if isinstance(schema, list):
        return [brief(option) for option in schema]
    schema = {} if schema is True else schema
    if not isinstance(schema, dict) or schema.keys() & {"enum", "const"}:
        return schema
    schema = dict(schema)
    if not schema.keys() & _COMBINING:
        schema.setdefault("type", "object" if "properties" in schema else "string")
    kinds = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
    if "string" in kinds and "$ref" not in schema:
        most = _PATTERNED_CHARACTERS if schema.keys() & {"pattern", "format"} else _CHARACTERS
        schema |= _at_most(schema, "Length", most)
    if "array" in kinds and "$ref" not in schema:
        schema = {"items": True} | schema | _at_most(schema, "Items", _ITEMS)
    if "object" in kinds and not schema.keys() & {*_COMBINING, "minProperties", "patternProperties"}:
        schema |= _closed(schema)
    if ("integer" in kinds or "number" in kinds) and not schema.keys() & {"$ref", "multipleOf"}:
        schema = _small_integer(schema, kinds)
    for keyword in schema.keys() & {"items", "prefixItems", "anyOf", "oneOf", "allOf"}:
        if keyword != "allOf" or (isinstance(schema[keyword], list) and len(schema[keyword]) == 1):
            schema[keyword] = brief(schema[keyword])
    for keyword in schema.keys() & {"properties", "$defs", "definitions"}:
        if isinstance(schema[keyword], dict):
            schema[keyword] = {name: brief(value) for name, value in schema[keyword].items()}
    return schema


def _numbers(schema: JsonSchema, *keywords: str) -> dict[str, Any]:
    given = {keyword: schema[keyword] for keyword in keywords if type(schema.get(keyword)) in (int, float)}
    return {keyword: value for keyword, value in given.items() if abs(value) < math.inf}


def _at_most(schema: JsonSchema, measure: str, most: int) -> JsonSchema:
    least, limit = f"min{measure}", f"max{measure}"
    given = _numbers(schema, least, limit)
    return {limit: min(given.get(limit, math.inf), max(given.get(least, 0), most))}


def _closed(schema: JsonSchema) -> JsonSchema:
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return {}
    undeclared = {str(key): schema.get("additionalProperties", True) for key in required if str(key) not in properties}
    return {"properties": properties | undeclared, "additionalProperties": False}


def _small_integer(schema: JsonSchema, kinds: list[Any]) -> JsonSchema:
    """Unchanged if no integer lies within the bounds."""
    below, above = _numbers(schema, "minimum", "exclusiveMinimum"), _numbers(schema, "maximum", "exclusiveMaximum")
    lows = [math.ceil(bound) if key == "minimum" else math.floor(bound) + 1 for key, bound in below.items()]
    highs = [math.floor(bound) if key == "maximum" else math.ceil(bound) - 1 for key, bound in above.items()]
    low = max([*lows, min([*highs, 0]) - _SPAN])
    high = min([*highs, max(low, 0) + _SPAN])
    if low > high:
        return schema
    kinds = ["integer", *(kind for kind in kinds if kind not in ("integer", "number"))]
    return {**schema, "type": kinds if kinds[1:] else "integer", "minimum": low, "maximum": high}

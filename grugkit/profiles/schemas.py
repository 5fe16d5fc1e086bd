"""A JSON schema as people give it: a dict, a pydantic class, or wrapped for some API."""

import contextlib
import json
from collections.abc import Callable, Mapping
from typing import Any

Schema = dict[str, Any]
WRAPPERS = ("json_schema", "schema", "function", "parameters", "input_schema", "value")  # no keywords of a schema
WRAPPER_TYPES = (None, "json_schema", "json_object", "json", "function")
BINDING = {"type", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
# The keywords that hold schemas: by name, or else one or a list of them.
BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
INNER = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def as_schema(value: Any) -> Schema:
    if hasattr(value, "model_json_schema"):
        return _everywhere(value.model_json_schema(), _as_a_class_means_it)
    if callable(getattr(value, "json_schema", None)):  # pydantic's TypeAdapter
        return _everywhere(value.json_schema(), _as_a_class_means_it)
    schema = value
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            schema = json.loads(value)
    if not isinstance(schema, Mapping):
        raise ValueError(
            'json_schema must be a dict such as {"type": "object", "properties": {...}}, or a class with '
            f"model_json_schema(), got {value!r:.80}"
        )
    return _everywhere(_unwrapped(schema), _with_its_tag_required)


def check_binds(schema: Mapping[str, Any] | None) -> None:
    """Refuse a schema that would constrain nothing. `properties` alone applies only to what is an object already."""
    if schema and not schema.keys() & BINDING:
        raise ValueError(
            f'this json_schema has no "type", so any text in quotes would pass it: {dict(schema)!r:.80}. Write it as '
            '{"type": "object", "properties": {...}, "required": [...]}.'
        )


def _unwrapped(schema: Mapping[str, Any]) -> Schema:
    """Take the schema out of an OpenAI response format or tool, an Anthropic tool or a TGI grammar."""
    if schema.get("type") in WRAPPER_TYPES and not schema.keys() & (BINDING - {"type"} | {"properties"}):
        for key in WRAPPERS:
            if isinstance(schema.get(key), Mapping):
                return _unwrapped(schema[key])
    if schema.get("type") == "json_object":
        return {"type": "object"}
    return dict(schema)


def _everywhere(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    if isinstance(schema, list | tuple):
        return [_everywhere(each, change) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    changed = dict(schema)
    for key, value in schema.items():
        if key in BY_NAME and isinstance(value, Mapping):
            changed[key] = {name: _everywhere(each, change) for name, each in value.items()}
        elif key in INNER:
            changed[key] = _everywhere(value, change)
    return change(changed)


def _with_its_tag_required(schema: Schema) -> Schema:
    """Make a union's discriminator required, since its members cannot be told apart without it."""
    tag = schema.get("discriminator")
    if "oneOf" in schema and isinstance(tag, Mapping) and "propertyName" in tag:
        del schema["discriminator"]
        schema["anyOf"] = schema.pop("oneOf")
        schema["required"] = [*schema.get("required", []), tag["propertyName"]]
    return schema


def _as_a_class_means_it(schema: Schema) -> Schema:
    """Read a schema as pydantic does: no extra fields by default, and a union takes any member that fits."""
    schema = _with_its_tag_required(schema)
    if "oneOf" in schema:
        schema["anyOf"] = schema.pop("oneOf")
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    return schema

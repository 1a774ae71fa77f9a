"""A plugin's fields as settings: described for the host, and checked against a run file."""

import dataclasses
import inspect
import json
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

_NAMES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "list",
    dict: "table",
}


def describe(plugin: Any) -> dict[str, object]:
    """The answer to the contract's `describe`."""
    hints = get_type_hints(plugin)
    settings = []
    for field in _fields(plugin):
        default = _default(field)
        settings.append(
            {
                "name": field.name,
                "type": _name(hints[field.name]),
                "doc": field.metadata.get("doc", ""),
                "required": default is dataclasses.MISSING,
                "default": None if default is dataclasses.MISSING else default,
            }
        )
    # A dataclass without a docstring gets its signature as one.
    doc = inspect.cleandoc(plugin.__doc__ or "")
    return {
        "summary": "" if doc.startswith(f"{plugin.__name__}(") else doc.partition("\n")[0],
        "config": settings,
        "grants": plugin.needs,
        "all_values": getattr(plugin, "all_values", False),
        "example": plugin.example,
        "example_answer": plugin.example_answer,
        "example_routes": plugin.example_routes,
        "example_env": plugin.example_env,
        "service_traits": plugin.service_traits,
    }


def create(plugin: Any, config: dict[str, Any]) -> Any:
    """An instance with these settings. The host has already refused unknown keys."""
    hints = get_type_hints(plugin)
    for field in _fields(plugin):
        key, hint = field.name, hints[field.name]
        if key not in config:
            if _default(field) is dataclasses.MISSING:
                raise ValueError(f'the key "{key}" is missing')
        elif not _fits(config[key], hint):
            raise ValueError(f"{key} is {json.dumps(config[key])}; its type is {_name(hint)}")
        elif hint is float:
            config[key] = float(config[key])
    instance = plugin(**config)
    instance.configure()
    return instance


def _fields(plugin: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(plugin) if field.init and field.name != "state"]


def _default(field: dataclasses.Field[Any]) -> object:
    factory = field.default_factory
    return field.default if factory is dataclasses.MISSING else factory()


def _name(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:
        return " | ".join(map(json.dumps, arguments))
    if origin in (Union, UnionType):
        return " | ".join(_name(choice) for choice in arguments if choice is not NoneType)
    return _NAMES.get(origin or hint, "any")


def _fits(value: Any, hint: Any) -> bool:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:
        return value in arguments
    if origin in (Union, UnionType):
        return any(_fits(value, choice) for choice in arguments)
    if origin in (list, dict) and isinstance(value, origin):
        items = value.values() if isinstance(value, dict) else value
        return not arguments or all(_fits(item, arguments[-1]) for item in items)
    if hint is float:
        return type(value) in (int, float)
    expected = origin or hint
    return type(value) is expected or expected not in (*_NAMES, NoneType)

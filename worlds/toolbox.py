"""Tool definitions by name, and whether a call keeps to its schema."""

import json
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import jsonschema_rs

from proxy.chat import Tool
from worlds.world import Action


class Toolbox:
    def __init__(self, tools: Iterable[Tool]) -> None:
        self.tools = list(tools)
        self.by_name = {tool["function"]["name"]: tool["function"] for tool in self.tools}
        self._validators: dict[str, Any] = {}

    def objection(self, action: Action) -> str | None:
        if action.name not in self.by_name:
            return f"there is no tool named {action.name}"
        if action.name not in self._validators:
            self._validators[action.name] = validator_of(self.by_name[action.name].get("parameters") or {})
        try:
            self._validators[action.name].validate(action.arguments)
        except ValueError as error:
            place = ".".join(map(str, getattr(error, "instance_path", ())))
            return f"{place or 'arguments'}: {str(error).splitlines()[0][:300]}"
        return None


def validator_of(schema: dict[str, Any]) -> Any:
    """It raises ValueError for a schema that is not sound."""

    def fetch(url: str) -> Any:
        raise LookupError("a $ref may point only within its schema")

    return jsonschema_rs.validator_for(schema, retriever=fetch, validate_formats=False)


@lru_cache(64)
def toolbox_of(tools: str) -> Toolbox:
    """From JSON. Thousands of definitions are read once, and not for each rollout."""
    return Toolbox(json.loads(tools))

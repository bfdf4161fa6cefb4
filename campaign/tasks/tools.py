"""Tool definitions as users have them: OpenAI's, MCP's or bare, or else guessed from the calls."""

import json
import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

from campaign.documents import Document, Key, Style, read_document
from campaign.inputs import below
from proxy.chat import Tool, function_tool
from worlds.toolbox import validator_of
from worlds.world import Action

MAX_TOOLS = 50_000
NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}


def read_tools(document: Document, value: Any, key: Key, folder: Path) -> str:
    """As JSON. `value` is a list, or the name of a file that holds one."""
    if isinstance(value, str):
        if not value.lstrip().startswith("["):
            return _read_file(path := below(folder, value), path.exists() and path.stat().st_mtime_ns)
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise document.error(key, f"not valid JSON: {error}") from error
    if not isinstance(value, list) or len(value) > MAX_TOOLS:
        raise document.error(key, f"it should be a list of at most {MAX_TOOLS} tools, or a file with one")
    tools: dict[str, Tool] = {}
    for i, entry in enumerate(value):
        given = entry.get("function", entry) if isinstance(entry, dict) else None
        if not isinstance(given, dict) or not NAME.fullmatch(name := str(given.get("name") or "")):
            raise document.error((*key, i), "a tool needs a name, of letters, digits, _, - and .")
        if name in tools:
            raise document.error((*key, i), f"{name} is defined twice")
        schema = given.get("parameters") or given.get("inputSchema") or given.get("input_schema") or {}
        try:
            validator_of(schema := {"type": "object"} | schema)
        except (ValueError, TypeError) as error:
            cause = str(error).splitlines()[0][:200]
            raise document.error((*key, i), f"the parameters of {name} are no JSON Schema: {cause}") from error
        tools[name] = function_tool(name, str(given.get("description") or "") or None, schema)
    return json.dumps(list(tools.values()))


def guessed_tools(actions: Iterable[Action]) -> str:
    """An argument has the types that it was seen with, and is required if every call has it."""
    calls: dict[str, list[dict[str, Any]]] = {}
    for action in actions:
        calls.setdefault(action.name, []).append(action.arguments)
    tools = []
    for name, seen in sorted(calls.items()):  # so that their order gives nothing away
        keys = dict.fromkeys(key for arguments in seen for key in arguments)
        types = {key: sorted({_TYPES.get(type(one[key]), "null") for one in seen if key in one}) for key in keys}
        properties = {key: {"type": own[0] if len(own) == 1 else own} for key, own in types.items()}
        required = [key for key in keys if all(key in arguments for arguments in seen)]
        tools.append(function_tool(name, None, {"type": "object", "properties": properties, "required": required}))
    return json.dumps(tools)


@lru_cache(64)
def _read_file(path: Path, changed_at: int) -> str:
    document = read_document(path, Style(is_data=lambda _: True))
    listed = document.value.get("tools") if isinstance(document.value, dict) else document.value
    return read_tools(document, listed if isinstance(listed, list) else None, (), path.parent)

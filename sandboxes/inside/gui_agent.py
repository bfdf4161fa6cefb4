"""The built-in `gui` harness: the model sees the goal, its earlier actions and the screen, and writes one action.

An action is a tool's name and its arguments in order, such as `click 3 4`: a third of the tokens of a tool call.
Each request stands alone, so a long episode needs no more context than its latest screens.
"""

from __future__ import annotations

import json
import re
import sys

from .mcp_client import DONE, LOOK, SERVER, connect
from .model_client import complete

SYSTEM = "You operate a screen. Reply with one action:"
UNREADABLE = "unreadable"  # no world has such a tool, so each counts it as an invalid action
NOTE_CHARACTERS = 300


def read(reply: str, schemas: dict[str, dict]) -> tuple[str, dict]:
    """The last line that is an action, so that a model may think aloud before it."""
    for line in reversed(reply.splitlines()):
        found = re.fullmatch(r"[\s`]*(?:action:[\s`]*)?(\w+)(.*)", line, re.IGNORECASE)
        if not found or found[1].lower() not in schemas:
            continue
        name, rest = found[1].lower(), found[2].strip().rstrip("`")
        fields = schemas[name].get("properties", {})
        if len(fields) == 1 and all(field.get("type") == "string" and "enum" not in field for field in fields.values()):
            return name, dict.fromkeys(fields, _text(rest))
        words = re.findall(r"-?\w+(?:\.\d+)?", rest.lower())
        if len(words) == len(fields):
            values = [int(word) if re.fullmatch(r"-?[0-9]{1,9}", word) else word for word in words]
            return name, dict(zip(fields, values))
    return UNREADABLE, {}


def write(name: str, values: list) -> str:
    """The inverse of `read`."""
    words = [str(value) for value in values]
    plain = [word.isprintable() and word == _text(word.strip().rstrip("`")) for word in words]
    return " ".join([name, *(word if plain[i] else json.dumps(word) for i, word in enumerate(words))])


def _text(written: str) -> str:
    """As it stands, or else in JSON's quotes."""
    quoted = re.fullmatch(r'\(?(".*")\)?', written)
    try:
        return json.loads(quoted[1]) if quoted else written
    except ValueError:
        return written


def manual(schemas: dict[str, dict]) -> str:
    lines, limits = [], {}
    for name, schema in schemas.items():
        fields = schema.get("properties", {})
        lines.append(" ".join([name, *("|".join(field.get("enum", [key.upper()])) for key, field in fields.items())]))
        limits.update({key[-1]: field["maximum"] for key, field in fields.items() if "maximum" in field})
    if "x" in limits and "y" in limits:
        lines.append(f"X runs from 0 (left) to {limits['x']}, and Y from 0 (top) to {limits['y']}.")
    return "\n".join(lines)


def main() -> None:
    with open(sys.argv[1]) as file:
        settings = json.load(file)
    world = connect().get(SERVER)
    schemas = {tool["name"]: tool["inputSchema"] for tool in world.tools()} if world else {}
    if not world or schemas.pop(LOOK, None) is None:
        sys.exit("the gui harness needs a task whose world has a screen")
    system = {"role": "system", "content": f"{settings['system']}\n{manual(schemas)}"}
    lines, screens, result = [sys.stdin.read().strip()], [], world.call(LOOK, {})  # type: ignore[var-annotated]
    for _ in range(settings["max_turns"]):
        urls = [f"data:{part['mimeType']};base64,{part['data']}" for part in result["content"] if "data" in part]
        screens = (screens + [{"type": "image_url", "image_url": {"url": url}} for url in urls])[-settings["screens"] :]
        content = [*screens, {"type": "text", "text": "\n".join(lines)}]
        reply = complete({"messages": [system, {"role": "user", "content": content}]})["content"] or ""
        print(reply, flush=True)
        name, arguments = read(reply, schemas)
        result = world.call(name, arguments)
        if (result.get("_meta") or {}).get(DONE):
            return
        said = "" if name == UNREADABLE else " ".join(part.get("text", "") for part in result["content"]).strip()
        lines.append(f"Done: {write(name, list(arguments.values()))}" + f" ({said[:NOTE_CHARACTERS]})" * bool(said))

"""Tool calls as JSON between tags: how to read them, and how to teach them to a template with no tools."""

import json
import re
from itertools import groupby
from typing import Any

from proxy.chat import Tool
from proxy.rendering.renderer import new_tool_call
from trees.messages import ToolCall, are_arguments

OPEN, CLOSE = "<tool_call>", "</tool_call>"
INSTRUCTIONS = f"""You can call these tools:
%s

To call one, write:
{OPEN}
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
{CLOSE}"""

_START = re.compile(rf"{OPEN}\s*")
_END = re.compile(rf"\s*{CLOSE}")


def read_calls(text: str) -> tuple[str, tuple[ToolCall, ...]]:
    """The well-formed calls in a reply, and the text that is left."""
    calls, kept, position = [], [], 0
    for start in _START.finditer(text):
        if start.start() < position:  # inside an argument of the last call
            continue
        try:
            call, stop = json.JSONDecoder().raw_decode(text, start.end())
        except (ValueError, RecursionError):
            continue
        if (end := _END.match(text, stop)) and isinstance(call, dict):
            name, arguments = call.get("name"), call.get("arguments") or {}
            if name and isinstance(name, str) and are_arguments(arguments):
                calls.append(new_tool_call(name, arguments))
                kept.append(text[position : start.start()])
                position = end.end()
    return ("".join([*kept, text[position:]]).strip() if calls else text), tuple(calls)


def spell_out(messages: list[dict[str, Any]], tools: list[Tool]) -> list[dict[str, Any]]:
    """The same conversation with its tools, calls and results written into ordinary messages."""
    result: list[dict[str, Any]] = []
    for from_tools, run in groupby(messages, lambda message: message["role"] == "tool"):
        if from_tools:
            texts = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            result.append({"role": "user", "content": "\n".join(texts)})
        else:
            result += map(_with_calls_as_text, run)
    if tools:
        system = [result.pop(0)["content"]] if result[0]["role"] == "system" else []
        listing = INSTRUCTIONS % "\n".join(_json(tool["function"]) for tool in tools)
        result.insert(0, {"role": "system", "content": "\n\n".join([*system, listing])})
    return result


def _with_calls_as_text(message: dict[str, Any]) -> dict[str, Any]:
    calls = [f"{OPEN}\n{_json(call['function'])}\n{CLOSE}" for call in message.get("tool_calls", ())]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)

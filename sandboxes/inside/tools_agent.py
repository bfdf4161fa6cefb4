"""The built-in `tools` harness: the model calls the tools of the MCP servers, until it replies without a call."""

from __future__ import annotations

import json
import sys

from .mcp_client import DONE, SERVER, Client, connect
from .model_client import complete


def use(call: dict, known: dict[str, tuple[Client, str]]) -> dict:
    name = call["function"]["name"]
    try:
        client, tool = known[name]
        return client.call(tool, dict(json.loads(call["function"]["arguments"] or "{}")))
    except (KeyError, ValueError, TypeError):
        cause = "the arguments are not a JSON object" if name in known else f"there is no tool named {name}"
        return {"content": [{"type": "text", "text": cause}], "isError": True}


def content_of(result: dict) -> list[dict]:
    parts = result.get("content", [])
    text = "\n".join(part["text"] for part in parts if part["type"] == "text")
    text = f"Error: {text}" if result.get("isError") and not text.startswith("Error:") else text
    urls = [f"data:{part['mimeType']};base64,{part['data']}" for part in parts if part["type"] == "image"]
    return [{"type": "text", "text": text}, *({"type": "image_url", "image_url": {"url": url}} for url in urls)]


def main() -> None:
    with open(sys.argv[1]) as file:
        settings = json.load(file)
    known, tools = {}, []
    for server, client in sorted(connect().items(), key=lambda pair: pair[0] != SERVER):
        for tool in client.tools():
            name = f"{server}__{tool['name']}" if tool["name"] in known else tool["name"]
            known[name] = client, tool["name"]
            function = {"name": name, "description": tool.get("description"), "parameters": tool["inputSchema"]}
            tools.append({"type": "function", "function": function})
    messages = [{"role": "system", "content": settings["system"]}, {"role": "user", "content": sys.stdin.read()}]
    for _ in range(settings["max_turns"]):
        reply = complete({"messages": messages, "tools": tools, "tool_choice": settings["tool_choice"]})
        print(reply["content"] or "", flush=True)
        calls = reply.get("tool_calls") or []
        results = [use(call, known) for call in calls]
        if not calls or any((result.get("_meta") or {}).get(DONE) for result in results):
            return
        messages.append(reply)
        for number, call in enumerate(calls):
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": content_of(results[number])})

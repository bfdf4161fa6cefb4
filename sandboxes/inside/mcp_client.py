"""How the built-in agents call the MCP servers in MCP_CONFIG. A sandbox has only the standard library."""

from __future__ import annotations

import json
import os
import subprocess
import sys

SERVER = "tools"  # the one that is the task's world
LOOK = "screenshot"  # a tool of every world that has a screen. It is no step
DONE = "arborl/done"  # in a result's `_meta`, once the world's episode is over


class Client:
    def __init__(self, name: str, command: str) -> None:
        self.name, self.count = name, 0
        self.process = subprocess.Popen([command], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        us = {"name": "arborl", "version": "1"}
        self.ask("initialize", {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": us})
        self.send({"method": "notifications/initialized"})

    def tools(self) -> list[dict]:
        pages = [self.ask("tools/list", {})]
        while pages[-1].get("nextCursor"):
            pages.append(self.ask("tools/list", {"cursor": pages[-1]["nextCursor"]}))
        return [tool for page in pages for tool in page.get("tools", [])]

    def call(self, name: str, arguments: dict) -> dict:
        """A result as MCP has it: `content`, and perhaps `isError` and `_meta`."""
        return self.ask("tools/call", {"name": name, "arguments": arguments})

    def ask(self, method: str, params: dict) -> dict:
        self.count += 1
        self.send({"id": self.count, "method": method, "params": params})
        for line in self.process.stdout or ():
            message = json.loads(line) if line.startswith(b"{") else {}
            if "method" in message and "id" in message:
                self.send({"id": message["id"], "result": {}})  # a ping
            elif message.get("id") == self.count:
                error = {"type": "text", "text": message.get("error", {}).get("message", "")}
                return message.get("result", {"content": [error], "isError": True})
        sys.exit(f"the MCP server {self.name} has stopped")

    def send(self, message: dict) -> None:
        assert self.process.stdin
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        self.process.stdin.flush()


def connect() -> dict[str, Client]:
    with open(os.environ["MCP_CONFIG"]) as file:
        return {name: Client(name, server["command"]) for name, server in json.load(file)["mcpServers"].items()}

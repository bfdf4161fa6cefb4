"""A world as an MCP server. The harness starts a stdio server that only pipes its lines out of the sandbox, to here."""

import logging
from base64 import b64encode
from collections.abc import AsyncIterator
from typing import Any

from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.models import InitializationOptions
from mcp.server.stdio import stdio_server

from proxy.chat import function_tool
from sandboxes.inside.frames import CHUNK
from sandboxes.inside.mcp_client import DONE, LOOK, SERVER
from sandboxes.supervision import Channel
from worlds.play import Play
from worlds.world import ERROR, OVER, Action, Observation, Transition

MAX_LINE = 16 << 20
SCREENSHOT = function_tool(LOOK, "See the screen. Every other tool shows it too.", {"properties": {}})
# The library logs a page for each request that it does not know, and Claude Code opens with one.
logging.getLogger("mcp").setLevel(logging.CRITICAL)
logging.getLogger().addFilter(lambda entry: "/mcp/" not in entry.pathname)


class Lines:
    """A channel, as the two text files that the library's transport takes."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    async def __aiter__(self) -> AsyncIterator[str]:
        rest = b""
        while len(rest) < MAX_LINE and (data := await self._channel.read()):
            *lines, rest = (rest + data).split(b"\n")
            for line in lines:
                yield line.decode(errors="replace")

    async def write(self, text: str) -> None:
        data = text.encode()
        for start in range(0, len(data), CHUNK):
            await self._channel.write(data[start : start + CHUNK])

    async def flush(self) -> None:
        """Nothing is held back."""


async def serve(play: Play, channel: Channel) -> None:
    looks = bool(play.screen) and all(tool["function"]["name"] != LOOK for tool in play.world.tools())

    async def list_tools(*_: object) -> types.ListToolsResult:
        functions = (tool["function"] for tool in play.world.tools() + [SCREENSHOT] * looks)
        tools = [
            types.Tool(name=f["name"], description=f.get("description"), inputSchema=_schema(f.get("parameters")))
            for f in functions
        ]
        return types.ListToolsResult(tools=tools)

    async def call_tool(_: object, asked: types.CallToolRequestParams) -> types.CallToolResult:
        action = Action(asked.name, asked.arguments or {})
        is_look = looks and action.name == LOOK
        transition = Transition(Observation(image=play.screen)) if is_look else await play.step(action)
        seen = transition.observation
        text = f"{seen.text}\n{OVER}".strip() if transition.done and not seen.text.endswith(OVER) else seen.text
        content: list[Any] = [types.TextContent(type="text", text=text.encode(errors="replace").decode())]
        if seen.image:
            content.append(types.ImageContent(type="image", data=b64encode(seen.image).decode(), mimeType="image/png"))
        meta = {DONE: True} if transition.done else None
        return types.CallToolResult(content=content, isError=text.startswith(ERROR), _meta=meta)

    server = Server(SERVER, on_list_tools=list_tools, on_call_tool=call_tool)
    offered = types.ServerCapabilities(tools=types.ToolsCapability())
    lines: Any = Lines(channel)
    async with stdio_server(lines, lines) as (read, write):
        await server.run(
            read, write, InitializationOptions(server_name=SERVER, server_version="1", capabilities=offered)
        )


def _schema(parameters: dict[str, Any] | None) -> dict[str, Any]:
    return {"type": "object"} | (parameters or {})

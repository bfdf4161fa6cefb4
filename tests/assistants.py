"""An assistant's files, and its users as MCP clients."""

import asyncio
import re
from contextlib import asynccontextmanager

import httpx2
from mcp import ClientSession
from mcp.client.streamable_http import streamable_http_client

from assistant.serve import listening
from assistant.settings import read_offer

KEYS = {"ANNA_KEY": "anna-0123456789abcdef", "BO_KEY": "bo-0123456789abcdef"}


def write_assistant(folder, url, campaign="", anna="", more="", harness="shell"):
    """Anna's questions go to anna.inbox, and her workspace starts with a.txt. Bo has nothing."""
    (folder / "files").mkdir(exist_ok=True)
    (folder / "files/a.txt").write_text("apples\n")
    engine = f"engine: {{url: '{url}'}}\n" if url else ""
    (folder / "c.yaml").write_text(f"model: m\nharnesses: [{harness}]\n{engine}{campaign}")
    (folder / "a.yaml").write_text(
        "campaign: c.yaml\nrun_dir: run\nport: 0\nusers:\n"
        f"  anna: {{key_env: ANNA_KEY, notify: 'cat >>anna.inbox', folder: files, {anna}}}\n"
        f"  bo: {{key_env: BO_KEY, notify: 'exit 3'}}\n{more}"
    )
    return folder / "a.yaml"


def latest_question(folder):
    """Its text, and the codes for yes and no."""
    return re.findall(
        r"(?s)(.*?)In the chat, reply (\w+) for yes, or (\w+) for no", (folder / "anna.inbox").read_text()
    )[-1]


class Client:
    def __init__(self, url, key):
        self.url, self.key = url, key

    @asynccontextmanager
    async def session(self):
        async with (
            httpx2.AsyncClient(
                headers={"Authorization": f"Bearer {self.key}"}, timeout=60, trust_env=False, verify=False
            ) as http,
            streamable_http_client(self.url, http_client=http) as (read, write, *_),
            ClientSession(read, write) as session,
        ):
            await session.initialize()
            yield session

    async def __call__(self, tool, **arguments):
        async with self.session() as session:
            result = await session.call_tool(tool, arguments)
        return "ERROR " * result.is_error + result.content[0].text


@asynccontextmanager
async def serving(file):
    """Anna and Bo."""
    async with listening(read_offer(file)) as (server, listener):
        url, running = (
            f"http://127.0.0.1:{listener.getsockname()[1]}/mcp",
            asyncio.create_task(server.serve([listener])),
        )
        try:
            yield [Client(url, key) for key in KEYS.values()]
        finally:
            server.should_exit = True
            await running

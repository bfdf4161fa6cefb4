"""Stand-ins for Android: MobileWorld servers on loopback, and an `adb` program."""

import asyncio
import base64
import io
import os
import zlib
from contextlib import asynccontextmanager
from functools import cache

from aiohttp import web
from PIL import Image

from worlds.devices.pool import Pool
from worlds.devices.settings import DeviceSettings

DUMP = '<?xml version="1.0"?><hierarchy><node class="Button" text="{}" checked="true" focused="false" bounds="[0,0][9,9]"/></hierarchy>'


@cache
def png(shade):
    Image.new("RGB", (100, 200), tuple(shade.to_bytes(4)[1:])).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


class Server:
    """Its task `type-WORD` is done when just that has been typed. The screen shows every action since `init`."""

    def __init__(self, tasks):
        self.tasks, self.task, self.actions = tasks, None, []
        self.sessions = []  # the actions that followed each `init`
        self.intrusions = 0  # `init` calls that came while another's task was running
        self.healthy, self.skin, self.dead = True, "", False
        self.on = {}  # path -> what happens when such a call has been carried out, before it is answered

    async def start(self, port=0):
        self._server = web.Server(self._handle)
        self._socket = await asyncio.get_running_loop().create_server(self._server, "127.0.0.1", port)
        self.port, self.dead, self.task = self._socket.sockets[0].getsockname()[1], False, None
        self.url = f"http://127.0.0.1:{self.port}"

    async def kill(self):
        self.dead = True
        self._socket.close()
        for connection in self._server.connections:
            if connection.transport:
                connection.transport.abort()

    async def _handle(self, request):
        body = await request.json() if request.can_read_body else {}
        if request.path != "/health" and not self.healthy:
            return web.json_response({"detail": "Device is not healthy"}, status=500)
        answer = self._answer(request.method, request.path, request.query, body)
        if request.path in self.on:
            answer = await self.on[request.path](self) or answer
        return web.json_response(answer)

    def _answer(self, method, path, query, body):
        typed = "".join(action["text"] for action in self.actions if action["action_type"] == "input_text")
        match method, path:
            case "GET", "/health":
                return {"ok": self.healthy}
            case "GET", "/task/list":
                return [{"name": name} for name in self.tasks]
            case "GET", "/task/goal":
                return f"Type {query['task_name'].removeprefix('type-')}"
            case "POST", "/task/init":
                self.intrusions += self.task is not None
                self.task, self.actions = body["task_name"], []
                self.sessions.append((self.task, self.actions))
            case "POST", "/task/tear_down":
                self.task = None
            case "GET", "/screenshot":
                shade = zlib.crc32(f"{self.skin}{self.actions}".encode())
                return {"b64_png": base64.b64encode(png(shade)).decode()}
            case "GET", "/xml":
                return {"content": DUMP.format(len(self.actions))}
            case "POST", "/step":
                self.actions.append(body["action"])
                return {"result": "Blue." if body["action"]["action_type"] == "ask_user" else "OK"}
            case "GET", "/task/eval":
                return {"score": float(body["task_name"] == self.task == f"type-{typed}"), "reason": ""}
            case _:
                raise web.HTTPNotFound
        return "OK"


@asynccontextmanager
async def lending(**settings):
    settings = DeviceSettings(**{"settle": 0} | settings)
    pool = Pool(settings)
    try:
        yield pool, settings
    finally:
        await pool.close()


@asynccontextmanager
async def fleet(count, tasks=("type-abc",), **settings):
    servers = [Server(tasks) for _ in range(count)]
    for server in servers:
        await server.start()
    try:
        async with lending(urls=[server.url for server in servers], **settings) as (pool, settings):
            yield servers, pool, settings
    finally:
        for server in servers:
            await server.kill()


def install_adb(folder, monkeypatch):
    """As the real one does, it joins its arguments into one line for a shell. The phone's programs log theirs."""
    (programs := folder / "system").mkdir()
    (folder / "screen.png").write_bytes(png(7))
    log = f'printf "%s\\n" "${{0##*/}}" "$@" "" >>{folder}/log'
    scripts = {
        folder / "adb": f"[ -e {folder}/unplugged ] && echo \"adb: device '$2' not found\" >&2 && exit 1\n"
        f'shift 3; cd {folder}; PATH={programs}:$PATH exec sh -c "$(printf %s "$*" | sed s,/data/local/tmp,{folder},)"',
        programs / "getprop": "echo 1",
        programs / "screencap": f"cat {folder}/screen.png",
        programs / "uiautomator": f"echo '{DUMP.format('Send')}' >$2",
        programs / "pm": "echo package:com.android.providers.settings; echo package:com.android.settings",
        programs / "settings": f"cat {folder}/keyboard 2>/dev/null; true",
    } | {programs / name: log for name in ("input", "am", "monkey")}
    for path, script in scripts.items():
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    return lambda: [call.split("\n") for call in (folder / "log").read_text().strip().split("\n\n")]

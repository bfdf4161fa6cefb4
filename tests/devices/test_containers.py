import asyncio
import base64
import ctypes
import os
import subprocess
from pathlib import Path

import pytest

from tests.docker_engine import IMAGE
from tests.phones import lending, png
from worlds.devices.settings import DeviceTask
from worlds.devices.world import DeviceWorld
from worlds.world import Action, WorldFault

SERVER = f"""
import http.server, json, os
steps = []
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        steps.extend([1] * (self.path == "/step"))
        answer = {{"ok": not os.path.exists("/broken"), "score": len(steps), "b64_png": "{base64.b64encode(png(1)).decode()}"}}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps([{{"name": "count"}}] if self.path == "/task/list" else answer).encode())
    do_POST = do_GET
import socketserver
socketserver.TCPServer.allow_reuse_address = True
socketserver.TCPServer(("", 6800), Handler).serve_forever()
"""


@pytest.fixture
def engine(docker_engine):
    """The test joins the engine's own network, where ports are published."""
    pid = Path(os.environ["DOCKER_HOST"].removeprefix("unix://")).with_name("pid").read_text()
    setns = ctypes.CDLL(None).setns
    with open("/proc/thread-self/ns/net") as ours, open(f"/proc/{pid}/ns/net") as engines:
        assert not setns(engines.fileno(), 0)
        try:
            subprocess.run(["sh", "-c", 'PATH="$PATH:/usr/sbin" ip link set lo up'], check=True)
            network = docker_engine.networks.create("phones")
            template = docker_engine.containers.create(IMAGE, ["python3", "-c", SERVER])
            template.commit("arborl-test-phone")
            template.remove()
            yield docker_engine
            network.remove()
        finally:
            setns(ours.fileno(), 0)


async def test_containers_are_started_restarted_replaced_and_removed(engine):
    def phones():
        return engine.containers.list(all=True, filters={"ancestor": "arborl-test-phone"})

    given = {"copies": 1, "containers": {"network": "phones"}, "start_timeout": 4}
    async with lending(urls="docker://arborl-test-phone", **given) as (pool, settings):
        await (world := DeviceWorld(pool, settings, DeviceTask(task="count"))).reset(0)
        await world.step(Action("navigate_home"))
        [first] = phones()
        await asyncio.to_thread(first.kill)
        await world.step(Action("navigate_back"))
        assert await world.evaluate() == 2 and phones() == [first]
        first.exec_run("touch /broken")  # which a restart does not cure
        assert await world.evaluate() == 2
        assert len(phones()) == 1 and phones() != [first]
        await world.close()
    assert not phones()


async def test_an_image_that_cannot_be_had_is_named(docker_engine):
    async with lending(urls="docker://Not-An-Image", copies=1) as (pool, _):
        with pytest.raises(WorldFault, match="Docker failed with Not-An-Image"):
            await pool.acquire()

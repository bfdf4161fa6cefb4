"""What holds of a sandbox, whichever backend makes it."""

import asyncio
import re
import shutil
import socket
import time
import uuid
from contextlib import asynccontextmanager

import psutil
import pytest
from aiohttp import web

from sandboxes.egress import forbidden
from sandboxes.job import PROXY_PORT, WORLD_PORT, Job
from sandboxes.sandbox import Sandbox
from sandboxes.settings import SandboxSettings
from tests.docker_engine import IMAGE
from trees.errors import Failure


@pytest.fixture(params=["bubblewrap", "docker"])
async def run(request):
    if request.param == "docker":
        request.getfixturevalue("docker_engine")
        await Sandbox(SandboxSettings(backend="docker", image=IMAGE)).require()

    def run(command, timeout=30, limits=None, variables=None, never=(), **options):
        settings = SandboxSettings(backend=request.param, image=IMAGE, **limits or {})
        return Sandbox(settings, variables, never=never).run(Job(command, timeout, **options))

    return run


def survivors(marker):
    return [p for p in psutil.process_iter(["cmdline"]) if marker in " ".join(p.info["cmdline"] or ())]


async def test_a_command_gets_its_input_files_and_environment(run):
    files = {"deep/é.txt": b"file ", "tool": b"#!/bin/sh\necho tool"}
    finished = await run(
        "cat - deep/é.txt; ./tool; echo $A >/dev/stderr; exit 3", stdin=b"in ", files=files, env={"A": "b"}
    )
    assert (finished.exit_code, finished.stdout, finished.stderr) == (3, "in file tool\n", "b\n")


async def test_the_workspace_is_handed_on_as_it_was_left(run):
    listing = "find . -printf '%p %y %m %n %l %T@\\n' | sort"
    made = await run(
        f"mkdir -p d/e; echo x >d/f; ln d/f hard; ln -s d/f soft; mkfifo pipe; ln -s / root; mkdir __pycache__; touch __pycache__/a; chmod 000 d/f; chmod 500 d; {listing}",
        keep_workspace=True,
    )
    assert (await run(listing, workspace=made.workspace)).stdout == made.stdout
    assert (await run("chmod 600 hard; cat soft", workspace=made.workspace)).stdout == "x\n"


async def test_an_answer_to_a_client_that_has_gone_is_not_waited_for(run):
    ended = []

    async def answer_late(channel):
        while await channel.read():
            pass
        with pytest.raises(BrokenPipeError):
            await channel.write(b"late")
        ended.append(True)

    await run(f"echo hi >/dev/tcp/127.0.0.1/{WORLD_PORT}; sleep 0.5", world=answer_late)
    assert ended


async def test_host_files_secrets_and_processes_are_out_of_sight(run, tmp_path, monkeypatch):
    (tmp_path / "secret").write_text("hunter2")
    (tmp_path / "config.json").write_text('{"proxies": {"default": {"httpProxy": "http://me:hunter2@proxy.invalid"}}}')
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("SECRET", "hunter2")
    finished = await run(
        f"cat {tmp_path}/secret {__file__}; env; cat /proc/*/environ; echo /proc/[0-9]*; touch /usr/x /x /dev/x"
    )
    assert "hunter2" not in finished.output
    assert finished.stdout.count("/proc/") <= 4
    assert finished.stderr.count("touch: cannot touch") == 3


async def test_the_proxy_is_the_only_server_in_reach(run, tmp_path):
    async def greet(_, writer):
        writer.write(b"proxy\n")
        writer.close()

    abstract = f"@{uuid.uuid4().hex}"
    with (
        socket.create_server(("127.0.0.1", 0)) as other,
        socket.create_server(str(tmp_path / "socket"), family=socket.AF_UNIX),
        socket.create_server(abstract.replace("@", "\0"), family=socket.AF_UNIX),
    ):
        for name in (tmp_path / "socket", abstract):
            connect = f"import socket; socket.socket(socket.AF_UNIX).connect('{name}'.replace('@', chr(0)))"
            assert re.search("FileNotFound|ConnectionRefused", (await run("python3 -", stdin=connect.encode())).stderr)
        async with await asyncio.start_server(greet, "127.0.0.1", 0) as proxy:
            port, others = proxy.sockets[0].getsockname()[1], other.getsockname()[1]
            command = f"cat </dev/tcp/127.0.0.1/{PROXY_PORT}; : </dev/tcp/127.0.0.1/{others}; grep -c : /proc/net/dev"
            finished = await run(command, proxy_port=port)
    assert finished.stdout == "proxy\n1\n"
    assert "Connection refused" in finished.stderr


@pytest.mark.parametrize("ending", ["exit", "sleep 99"])
async def test_nothing_outlives_the_job(run, ending):
    marker = uuid.uuid4().hex
    command = f"trap '' TERM; setsid bash -c 'sleep 99; : {marker}' & echo done >work; {ending}"
    finished = await run(command, timeout=1, keep_workspace=True)
    assert finished.limit == ("" if ending == "exit" else "time")
    assert not survivors(marker)
    assert (await run("cat work", workspace=finished.workspace)).stdout == "done\n"


async def test_the_report_survives_a_reply_that_is_still_on_its_way(run):
    async def chatter(_, writer):
        time.sleep(0.3)  # the job ends while the host is busy
        writer.write(b"late")
        writer.close()

    async with await asyncio.start_server(chatter, "127.0.0.1", 0) as proxy:
        command = f"echo hi >/dev/tcp/127.0.0.1/{PROXY_PORT}; sleep 0.1; head -c 99999 /dev/zero >work"
        finished = await run(command, proxy_port=proxy.sockets[0].getsockname()[1], keep_workspace=True)
    assert finished.exit_code == 0 and len(finished.workspace) > 99999


async def test_a_request_that_the_proxy_dropped_unanswered_is_sent_again(run):
    requests = []

    async def second_time(reader, writer):
        requests.append(await reader.readline())
        writer.write(b"answer\n" * (len(requests) > 1))
        writer.close()

    async with await asyncio.start_server(second_time, "127.0.0.1", 0) as proxy:
        command = f"exec 3<>/dev/tcp/127.0.0.1/{PROXY_PORT}; echo ask >&3; cat <&3"
        finished = await run(command, proxy_port=proxy.sockets[0].getsockname()[1])
    assert (finished.stdout, requests) == ("answer\n", [b"ask\n"] * 2)


async def test_cancelling_kills_the_sandbox(run):
    marker = uuid.uuid4().hex
    running = asyncio.create_task(run(f"sleep 99; : {marker}"))
    while not (processes := survivors(marker)):
        await asyncio.sleep(0.05)
    running.cancel()
    await asyncio.wait([running])
    await asyncio.to_thread(psutil.wait_procs, processes, 5)
    assert not survivors(marker)


async def test_the_supervisor_shrugs_off_signals(run):
    finished = await run("for s in INT TERM KILL STOP; do kill -$s 1 $PPID; done; echo alive")
    assert (finished.exit_code, finished.stdout) == (0, "alive\n")


async def test_memory_is_limited_for_one_process_and_for_all_together(run):
    hog = "python3 -c 'import time; x = b\"x\" * (%d << 20); time.sleep(20)'"
    assert (await run(hog % 200, limits={"memory_mb": 100})).limit == "memory"
    assert (await run(f"for i in 1 2 3 4; do {hog % 50} & done; wait", limits={"memory_mb": 100})).limit == "memory"


async def test_processes_are_limited_for_each_sandbox(run):
    count = "import os, time\nn = 0\ntry:\n while n < 99:\n  os.fork() or time.sleep(9)\n  n += 1\nfinally:\n print(n, flush=True)\n time.sleep(1)"
    both = await asyncio.gather(*(run("python3 -", stdin=count.encode(), limits={"processes": 20}) for _ in range(2)))
    assert all(13 <= int(finished.stdout) < 20 for finished in both)


async def test_disk_is_limited(run):
    command = "for f in big /tmp/big /dev/shm/big; do head -c 9M /dev/zero >$f; done; truncate -s 1T sparse; unshare -Urm true"
    finished = await run(command, limits={"disk_mb": 2}, keep_workspace=True)
    assert finished.stderr.count("head: ") == 3 and finished.exit_code
    assert len(finished.workspace) < 3 << 20


async def test_output_is_limited(run):
    finished = await run("yes", limits={"output_mb": 1})
    assert finished.limit == "output" and len(finished.stdout) <= 1 << 15


@asynccontextmanager
async def web_server():
    async def answer(request):
        return web.Response(text=f"served {request.path_qs}\n")

    runner = web.ServerRunner(web.Server(answer))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    yield runner.addresses[0][1]
    await runner.cleanup()


FETCH = b"""
import os, sys, http.client
def get(way, port):
    proxy = os.environ["HTTPS_PROXY"].removeprefix("http://")
    connection = http.client.HTTPConnection(f"localhost:{port}" if way == "direct" else proxy)
    if way == "tunnel":
        connection.set_tunnel("localhost", int(port))
    try:
        connection.request("GET", f"http://localhost:{port}/a?b" if way == "plain" else "/a?b")
        return connection.getresponse().read().decode().strip()
    except OSError as error:
        return "refused"
for port in sys.argv[1:]:
    print(*(get(way, port) == "served /a?b" for way in ("direct", "plain", "tunnel")))
"""


async def test_only_granted_hosts_are_in_reach_and_never_the_campaigns_own_endpoint(run):
    async with web_server() as granted, web_server() as other, web_server() as engine:
        hosts = f"localhost:{granted}", f"localhost:{engine}", f"*:{other}"
        command = f"python3 - {granted} {other} {engine}"
        finished = await run(command, stdin=FETCH, hosts=hosts, never=[("127.0.0.1", engine)])
    assert finished.stdout.splitlines() == ["True True True", "False False False", "False False False"]
    assert finished.refused_hosts == (f"localhost:{other}", f"localhost:{engine}")


@pytest.mark.parametrize(
    ("address", "port", "named", "allowed"),
    [
        ("169.254.169.254", 80, True, False),
        ("::ffff:169.254.169.254", 80, True, False),
        ("fd00:ec2::254", 80, True, False),
        ("10.0.0.5", 8265, True, False),
        ("10.0.0.5", 443, False, False),
        ("10.0.0.5", 443, True, True),
        ("93.184.216.34", 443, False, True),
    ],
)
def test_no_grant_covers_a_metadata_address_or_ray(address, port, named, allowed):
    assert (forbidden(address, port, named) is None) == allowed


async def test_a_granted_variable_is_there_and_its_value_is_not_in_the_output(run):
    variables = {"KEY": "hunter2hunter2"}
    finished = await run("echo $KEY ${#KEY}", env=variables, variables=variables)
    assert finished.stdout == "$KEY 14\n"


@pytest.mark.parametrize(("theirs", "ours"), [("1.41", "1.41"), ("1.57", "1.52")])
async def test_docker_is_spoken_to_in_a_version_that_we_know(monkeypatch, tmp_path, theirs, ours):
    async def answer(request):
        paths.append(request.path)
        return web.json_response({"ApiVersion": theirs, "NCPU": 1, "ID": "engine"})

    paths, runner = [], web.ServerRunner(web.Server(answer))
    await runner.setup()
    await web.UnixSite(runner, tmp_path / "socket").start()
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/socket")
    await asyncio.to_thread(lambda: Sandbox(SandboxSettings()).docker)
    await runner.cleanup()
    assert set(paths) == {"/version", f"/v{ours}/info"}


async def test_with_no_backend_the_error_says_how_to_get_one(monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    with pytest.raises(Failure, match="apt-get install bubblewrap"):
        await Sandbox(SandboxSettings()).require()

import asyncio
import shutil
import socket
import uuid

import psutil
import pytest

from sandboxes.bubblewrap import Bubblewrap
from sandboxes.job import PROXY_PORT, Job
from sandboxes.settings import SandboxSettings
from trees.errors import Failure


def run(command, timeout=30, limits=None, **options):
    return Bubblewrap(SandboxSettings(**limits or {})).run(Job(command, timeout, **options))


def survivors(marker):
    return [p for p in psutil.process_iter(["cmdline"]) if marker in " ".join(p.info["cmdline"] or ())]


async def test_a_command_gets_its_input_files_and_environment():
    files = {"deep/é.txt": b"file ", "tool": b"#!/bin/sh\necho tool"}
    finished = await run(
        "cat - deep/é.txt; ./tool; echo $A >/dev/stderr; exit 3", stdin=b"in ", files=files, env={"A": "b"}
    )
    assert (finished.exit_code, finished.stdout, finished.stderr) == (3, "in file tool\n", "b\n")


async def test_the_workspace_is_handed_on_as_it_was_left():
    listing = "find . -printf '%p %y %m %n %l %T@\\n' | sort"
    made = await run(
        f"mkdir -p d/e; echo x >d/f; ln d/f hard; ln -s d/f soft; chmod 000 d/f; chmod 500 d; {listing}",
        keep_workspace=True,
    )
    assert (await run(listing, workspace=made.workspace)).stdout == made.stdout
    assert (await run("chmod 600 hard; cat soft", workspace=made.workspace)).stdout == "x\n"


async def test_host_files_secrets_and_processes_are_out_of_sight(tmp_path, monkeypatch):
    (tmp_path / "secret").write_text("hunter2")
    monkeypatch.setenv("SECRET", "hunter2")
    finished = await run(
        f"cat {tmp_path}/secret {__file__}; env; cat /proc/*/environ; echo /proc/[0-9]*; touch /usr/x /x /dev/x"
    )
    assert "hunter2" not in finished.output
    assert finished.stdout.endswith("/proc/1 /proc/2\n")
    assert finished.stderr.count("Read-only file system") == 3


async def test_the_proxy_is_the_only_server_in_reach():
    async def greet(_, writer):
        writer.write(b"proxy\n")
        writer.close()

    with socket.create_server(("127.0.0.1", 0)) as other:
        async with await asyncio.start_server(greet, "127.0.0.1", 0) as proxy:
            port, others = proxy.sockets[0].getsockname()[1], other.getsockname()[1]
            command = f"cat </dev/tcp/127.0.0.1/{PROXY_PORT}; : </dev/tcp/127.0.0.1/{others}; grep -c : /proc/net/dev"
            finished = await run(command, proxy_port=port)
    assert finished.stdout == "proxy\n1\n"
    assert "Connection refused" in finished.stderr


@pytest.mark.parametrize("ending", ["exit", "sleep 99"])
async def test_nothing_outlives_the_job(ending):
    marker = uuid.uuid4().hex
    command = f"trap '' TERM; setsid bash -c 'sleep 99; : {marker}' & echo done >work; {ending}"
    finished = await run(command, timeout=1, keep_workspace=True)
    assert finished.limit == ("" if ending == "exit" else "time")
    assert not survivors(marker)
    assert (await run("cat work", workspace=finished.workspace)).stdout == "done\n"


async def test_cancelling_kills_the_sandbox():
    marker = uuid.uuid4().hex
    running = asyncio.create_task(run(f"sleep 99; : {marker}"))
    while not (processes := survivors(marker)):
        await asyncio.sleep(0.05)
    running.cancel()
    await asyncio.wait([running])
    await asyncio.to_thread(psutil.wait_procs, processes, 5)
    assert not survivors(marker)


async def test_the_supervisor_shrugs_off_signals():
    finished = await run("for s in INT TERM KILL STOP; do kill -$s 1; done; echo alive")
    assert (finished.exit_code, finished.stdout) == (0, "alive\n")


async def test_memory_is_limited_for_one_process_and_for_all_together():
    hog = "python3 -c 'import time; x = b\"x\" * (%d << 20); time.sleep(20)'"
    assert "MemoryError" in (await run(hog % 200, limits={"memory_mb": 100})).stderr
    assert (await run(f"for i in 1 2 3 4; do {hog % 50} & done; wait", limits={"memory_mb": 100})).limit == "memory"


async def test_processes_are_limited_for_each_sandbox():
    count = "import os, time\nn = 0\ntry:\n while n < 99:\n  os.fork() or time.sleep(9)\n  n += 1\nfinally:\n print(n, flush=True)\n time.sleep(1)"
    both = await asyncio.gather(*(run("python3 -", stdin=count.encode(), limits={"processes": 20}) for _ in range(2)))
    assert all(15 <= int(finished.stdout) < 20 for finished in both)


async def test_disk_is_limited():
    command = "for f in big /tmp/big /dev/shm/big; do head -c 9M /dev/zero >$f; done; truncate -s 1T sparse; unshare -Urm true"
    finished = await run(command, limits={"disk_mb": 2}, keep_workspace=True)
    assert finished.stderr.count("head: ") == 3 and finished.exit_code
    assert len(finished.workspace) < 3 << 20


async def test_output_is_limited():
    finished = await run("yes", limits={"output_mb": 1})
    assert finished.limit == "output" and len(finished.stdout) <= 1 << 15


async def test_without_bubblewrap_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    with pytest.raises(Failure, match="apt-get install bubblewrap"):
        await Bubblewrap(SandboxSettings()).require()

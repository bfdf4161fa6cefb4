"""A sandbox for each job, made by bubblewrap: the host's system programs, read-only, and nothing else."""

import asyncio
import marshal
import os
import shutil
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from functools import cache
from pathlib import Path

from sandboxes.job import PROXY_PORT, PYTHON, SUPPORT, WORKSPACE, Finished, Job, SandboxFault
from sandboxes.relay import relaying
from sandboxes.settings import SandboxSettings
from trees.errors import Failure

INIT = (Path(__file__).parent / "inside" / "init.py").read_text()
PATIENCE = 120.0  # seconds for a sandbox to start, and again to hand back its workspace
NOBODY = "65534"
HOME = "/tmp/home"
ENV = {"PATH": "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin", "HOME": HOME, "USER": "agent", "LANG": "C.UTF-8"}
ETC = {
    "/etc/passwd": f"agent:x:1000:1000::{HOME}:/bin/bash\nnobody:x:{NOBODY}:{NOBODY}::/:/bin/false\n".encode(),
    "/etc/group": f"agent:x:1000:\nnogroup:x:{NOBODY}:\n".encode(),
    "/etc/hosts": b"127.0.0.1 localhost sandbox\n",
}
HELP = """arborl runs agents only in sandboxes, and needs Linux with bubblewrap 0.8 or later for them.
  Debian, Ubuntu:  sudo apt-get install bubblewrap python3
  Fedora:          sudo dnf install bubblewrap python3
  Ubuntu 24.04 also needs an AppArmor profile that lets bwrap make user namespaces, or:
                   sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
  In a container:  start it with --privileged
  macOS, Windows:  use a Linux virtual machine, or WSL 2"""


class Bubblewrap:
    def __init__(self, settings: SandboxSettings) -> None:
        self.settings = settings

    async def require(self) -> None:
        """Say how to get a sandbox, unless one works here."""
        try:
            if sys.platform != "linux" or not shutil.which("bwrap"):
                raise SandboxFault("bwrap is not installed")
            if (finished := await self.run(Job("true", PATIENCE, keep_workspace=True))).exit_code != 0:
                raise SandboxFault(f"a trial command {finished.ending}: {finished.output}")
        except SandboxFault as fault:
            raise Failure(f"no sandbox works on this machine: {fault}\n{HELP}") from fault

    async def run(self, job: Job) -> Finished:
        """By the time this returns or is cancelled, everything that the job started has been killed."""
        async with AsyncExitStack() as stack:
            descriptors: list[int] = []

            def share(content: bytes) -> int:
                file = stack.enter_context(open(os.memfd_create("arborl"), "w+b"))  # noqa: SIM115
                file.write(content)
                file.seek(0)
                descriptors.append(file.fileno())
                return file.fileno()

            archive, errors = share(job.workspace), share(b"")
            argv = self._argv(job, share, archive)
            control, theirs = socket.socketpair()
            stack.enter_context(control)
            try:
                with theirs:
                    process = await asyncio.create_subprocess_exec(
                        *argv,
                        stdin=theirs.fileno(),
                        stdout=errors,
                        stderr=errors,
                        pass_fds=descriptors,
                        env={},
                        cwd="/",
                    )
            except OSError as error:
                raise SandboxFault(f"bwrap could not be started: {error}") from error
            stack.push_async_callback(_end, process)

            started, listeners = await _started(control)
            if not started:
                raise SandboxFault(f"the sandbox did not start: {_text(_content(errors))[-500:].strip()}")
            if job.proxy_port:
                await stack.enter_async_context(relaying(socket.socket(fileno=listeners[0]), job.proxy_port))
            report = await _report(control, job)
            if await process.wait() not in (0, 1):
                raise SandboxFault("the sandbox was killed from outside")
            if not report:
                return Finished(None, "sandbox", "", _text(_content(errors)), b"")
            head, _, output = report.partition(b"\n")
            ending, cut = head.decode().split()
            code, limit = (int(ending), "") if ending.isdigit() else (None, ending)
            return Finished(code, limit, _text(output[: int(cut)]), _text(output[int(cut) :]), _content(archive))

    def _argv(self, job: Job, share: Callable[[bytes], int], archive: int) -> list[str]:
        settings = self.settings
        orders = {
            "command": job.command,
            "stdin": job.stdin,
            "env": ENV | dict(job.env),
            "files": dict(job.files),
            "archive": archive,
            "keep": job.keep_workspace,
            "leave_out": job.leave_out,
            "port": PROXY_PORT if job.proxy_port else 0,
            "processes": settings.processes,
            "memory": settings.memory_mb << 20,
            "disk": settings.disk_mb << 20,
            "output": settings.output_mb << 20,
        }
        argv = [*_isolation(), "--proc", "/proc", "--dev", "/dev"]
        for folder in (WORKSPACE, "/tmp", "/dev/shm"):
            argv += ["--size", str(orders["disk"]), "--tmpfs", folder]
        for path, content in (ETC | {f"{SUPPORT}/{name}": content for name, content in job.support.items()}).items():
            argv += ["--file", str(share(content)), path]
        argv += ["--dir", HOME, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", WORKSPACE]
        return [*argv, PYTHON, "-I", "-S", "-X", "utf8", "-c", INIT, str(share(marshal.dumps(orders, 4)))]


@cache
def _isolation() -> list[str]:
    # Root is exempt from the process limit, and owns files that an agent must not read.
    drop_root = ["/usr/bin/setpriv", "--reuid", NOBODY, "--regid", NOBODY, "--clear-groups"]
    argv = [*(drop_root if os.geteuid() == 0 else []), shutil.which("bwrap") or "bwrap"]
    argv += ["--unshare-all", "--unshare-user", "--disable-userns", "--uid", "1000", "--gid", "1000"]
    argv += ["--die-with-parent", "--new-session", "--as-pid-1", "--hostname", "sandbox", "--clearenv"]
    argv += ["--cap-drop", "ALL", "--cap-add", "CAP_DAC_OVERRIDE", "--ro-bind", "/usr", "/usr"]
    for path in map(Path, ("/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")):
        if path.exists():
            argv += (
                ["--symlink", str(path.readlink()), str(path)] if path.is_symlink() else ["--ro-bind", *[str(path)] * 2]
            )
    for folder in ("/usr/src", "/usr/local/src", "/usr/local/etc"):  # people keep projects and secrets here
        if os.path.isdir(folder) and os.listdir(folder):
            argv += ["--tmpfs", folder, "--remount-ro", folder]
    return argv


async def _started(control: socket.socket) -> tuple[bytes, list[int]]:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(control, readable.set)
    try:
        await asyncio.wait_for(readable.wait(), PATIENCE)
    except TimeoutError:
        raise SandboxFault(f"waited {PATIENCE:.0f} s for the sandbox to start") from None
    finally:
        loop.remove_reader(control)
    return socket.recv_fds(control, 1, 1)[:2]


async def _report(control: socket.socket, job: Job) -> bytes:
    """Wait for the job's report, and tell the sandbox to end the job when its time is up."""
    reader, writer = await asyncio.open_connection(sock=control.dup())
    reading = asyncio.ensure_future(reader.read())
    deadline, extra = time.monotonic() + job.timeout, 0.0
    try:
        while not reading.done() and (left := deadline + extra - time.monotonic()) > 0:
            if not (await asyncio.wait([reading], timeout=left))[0]:
                extra = await job.extra_time()
        if not reading.done():
            writer.write_eof()
        return await asyncio.wait_for(reading, PATIENCE)
    except TimeoutError:
        raise SandboxFault(f"waited {PATIENCE:.0f} s for the sandbox to stop") from None
    finally:
        reading.cancel()
        writer.close()


async def _end(process: asyncio.subprocess.Process) -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGKILL)  # `process.kill` may reap it behind asyncio's back
    await process.wait()


def _content(descriptor: int) -> bytes:
    with open(descriptor, "rb", closefd=False) as file:
        file.seek(0)
        return file.read()


def _text(data: bytes) -> str:
    return data.decode(errors="replace")

"""Sandboxes made by bubblewrap: the host's system programs, read-only, and nothing else."""

import asyncio
import os
import shutil
import signal
import socket
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from sandboxes.backend import ENV, PROGRAMS, SUPERVISOR, SYSTEM_PYTHON, Limits, Started, memory_folders, programs
from sandboxes.job import HOME, Job, SandboxFault
from sandboxes.supervision import Line

NOBODY = "65534"
ETC = {
    "/etc/passwd": f"agent:x:1000:1000::{HOME}:/bin/bash\nnobody:x:{NOBODY}:{NOBODY}::/:/bin/false\n",
    "/etc/group": f"agent:x:1000:\nnogroup:x:{NOBODY}:\n",
    "/etc/hosts": "127.0.0.1 localhost sandbox\n",
}


@asynccontextmanager
async def start(job: Job, limits: Limits) -> AsyncIterator[Started]:
    if not shutil.which("bwrap"):
        raise SandboxFault("bwrap is not installed")
    with ExitStack() as stack:
        errors, *tables = (_nameless(stack, text) for text in ("", *ETC.values()))
        argv = [*_isolation(), "--proc", "/proc", "--dev", "/dev", "--ro-bind", str(programs()), PROGRAMS]
        for folder in memory_folders(job):
            argv += ["--size", str(limits.disk), "--tmpfs", folder]
        for path, descriptor in zip(ETC, tables, strict=True):
            argv += ["--file", str(descriptor), path]
        for install in job.installs:
            argv += ["--ro-bind", str(install.folder), install.mount]
        argv += ["--remount-ro", "/dev", "--remount-ro", "/", SYSTEM_PYTHON, *SUPERVISOR]
        ours, theirs = socket.socketpair()
        line = Line(*await asyncio.open_connection(sock=ours))
        stack.callback(line.writer.transport.abort)
        with theirs:
            streams: Any = {"stdin": theirs.fileno(), "stdout": theirs.fileno(), "stderr": errors}
            try:
                process = await asyncio.create_subprocess_exec(*argv, **streams, pass_fds=tables, env={}, cwd="/")
            except OSError as error:
                raise SandboxFault(f"bwrap could not be started: {error}") from error

        async def blame() -> str | None:
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), 2)
            return "sandbox" if process.returncode in (None, 1) else None  # else it was killed from outside

        orders = {"user": "", "env": ENV, "processes": limits.processes}
        try:
            yield Started(line, orders, lambda: os.pread(errors, 2000, 0).decode(errors="replace"), blame)
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), 2)
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGKILL)  # `process.kill` may reap it behind asyncio's back
            await process.wait()


def _nameless(stack: ExitStack, text: str) -> int:
    """Not by `memfd_create`, which the Pythons of uv and conda-forge lack."""
    descriptor = stack.enter_context(TemporaryFile(buffering=0)).fileno()  # noqa: SIM115
    os.pwrite(descriptor, text.encode(), 0)
    return descriptor


@cache
def _isolation() -> list[str]:
    # Root is exempt from the process limit, and owns files that an agent must not read.
    drop_root = ["/usr/bin/setpriv", "--reuid", NOBODY, "--regid", NOBODY, "--clear-groups"]
    argv = [*(drop_root if os.geteuid() == 0 else []), shutil.which("bwrap") or "bwrap"]
    argv += ["--unshare-all", "--unshare-user", "--disable-userns", "--uid", "1000", "--gid", "1000"]
    argv += ["--die-with-parent", "--new-session", "--as-pid-1", "--hostname", "sandbox", "--clearenv"]
    argv += ["--setenv", "PATH", "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"]
    argv += ["--cap-drop", "ALL", "--cap-add", "CAP_DAC_OVERRIDE", "--ro-bind", "/usr", "/usr"]
    for path in map(
        Path, ("/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache", "/etc/ssl/certs")
    ):
        if path.exists():
            argv += (
                ["--symlink", str(path.readlink()), str(path)] if path.is_symlink() else ["--ro-bind", *[str(path)] * 2]
            )
    for folder in ("/usr/src", "/usr/local/src", "/usr/local/etc"):  # people keep projects and secrets here
        if os.path.isdir(folder) and os.listdir(folder):
            argv += ["--tmpfs", folder, "--remount-ro", folder]
    return argv

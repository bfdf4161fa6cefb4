"""Process 1 of a sandbox: lay out the workspace, run the command within its limits, report.

Standard input is a socket to the host. We send one byte as the command starts, with the listener
that leads to the proxy, and the report at the end. The host closes its side when time is up.

We keep one capability, to read and replace the command's files whatever their modes. The command
has none, so it cannot trace us, and the kernel shields process 1 from its signals.

This runs twice for every rollout, so it imports only what loads in a millisecond.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import os
import resource
import select
import stat
import sys
import time

TAIL = 1 << 15
POLL_SECONDS = 0.1
TAR = "/bin/tar"


def spawn(argv: list[str], env: dict[str, str], streams: list[int], limits: dict[int, int]) -> int:
    pid = os.fork()
    if pid:
        return pid
    try:
        for number, descriptor in enumerate(streams):
            os.dup2(descriptor, number)
        os.closerange(3, 1 << 16)
        for name in (_signal.SIGPIPE, _signal.SIGXFSZ):
            _signal.signal(name, _signal.SIG_DFL)
        with open("/proc/self/oom_score_adj", "wb") as score:  # if the machine runs short, this goes first
            score.write(b"1000")
        for kind, limit in limits.items():
            hard = resource.getrlimit(kind)[1]
            resource.setrlimit(kind, (limit if hard < 0 else min(limit, hard),) * 2)
        os.execve(argv[0], argv, env)
    finally:
        os._exit(127)


def tar(arguments: list[str], archive: int, size: int) -> bool:
    return not os.waitpid(spawn([TAR, *arguments], {}, [archive, archive], {resource.RLIMIT_FSIZE: size}), 0)[1]


def put(name: str, content: bytes) -> None:
    """Write a file, in place of any link, folder or file that stands on the way to it."""
    path = os.getcwd()
    for part in name.split("/")[:-1]:
        path += "/" + part
        if os.path.lexists(path) and not stat.S_ISDIR(os.lstat(path).st_mode):
            os.unlink(path)
        os.makedirs(path, exist_ok=True)
        os.chmod(path, os.stat(path).st_mode | 0o500)
    if os.path.lexists(name):
        os.waitpid(spawn(["/bin/rm", "-rf", "--", name], {}, [], {}), 0)
    mode = 0o755 if content.startswith((b"#!", b"\x7fELF")) else 0o644
    with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(content)


def disarm(protected: list[str]) -> None:
    """Remove what would hang a verifier, or pass the verifier's own files off as the agent's work."""
    root = os.getcwd()
    secrets = [f"{root}/{name}/" for name in protected]
    # Python would import a package, an extension or cached bytecode in place of a verifier's module.
    modules = {secret[:-4] for secret in secrets if secret.endswith(".py/")}
    doomed = []
    for folder, folders, files in os.walk(root):
        for path in (f"{folder}/{name}" for name in folders + files):
            mode = os.lstat(path).st_mode
            stem, _, suffix = os.path.basename(path).partition(".")
            shadows = (stem == "__init__" and folder in modules) or (
                suffix.endswith("so") and f"{folder}/{stem}" in modules
            )
            if (shadows or "/__pycache__/" in path + "/") and not stat.S_ISDIR(mode):
                doomed.append(path)
            elif stat.S_ISLNK(mode):
                first_hop = os.path.normpath(os.path.join(folder, os.readlink(path))).replace("//", "/")
                targets = [first_hop + "/", os.path.realpath(path).rstrip("/") + "/"]
                special = any(t.startswith(("/proc/", "/dev/", "/arborl/")) and t != "/dev/null/" for t in targets)
                reveals = targets[1] == "/" or any(secret.startswith(targets[1]) for secret in secrets)
                if special or reveals or path in modules:
                    doomed.append(path)
            elif stat.S_ISFIFO(mode):
                doomed.append(path)
    for path in doomed:
        os.unlink(path)


def memory_used(limit: int) -> int:
    """Resident pages overstate what forked processes share, so a sum over the limit is taken again."""
    pids = [name for name in os.listdir("/proc") if name.isdigit() and name != "1"]
    inodes = sum(info.f_files - info.f_ffree for info in map(os.statvfs, (".", "/tmp", "/dev/shm"))) * 1024
    resident = sum(number_in(f"/proc/{pid}/status", b"VmRSS:") for pid in pids) * 1024
    if inodes + resident <= limit:
        return inodes + resident
    return inodes + sum(number_in(f"/proc/{pid}/smaps_rollup", b"\nPss:") for pid in pids) * 1024


def number_in(path: str, label: bytes) -> int:
    try:
        with open(path, "rb") as file:
            return int(file.read().rpartition(label)[2].split()[0])
    except (OSError, ValueError, IndexError):  # the process has just gone
        return 0


def watch(pid: int, wake: int, tails: dict[int, bytes], memory: int, output: int) -> str:
    """Wait for the command. Returns its exit status, or the name of the limit that it went over."""
    open_pipes, next_poll = list(tails), time.monotonic() + POLL_SECONDS
    while True:
        for ready in select.select([0, wake, *open_pipes], [], [], POLL_SECONDS)[0]:
            data = os.read(ready, 1 << 16)
            if ready == 0:
                return "time"
            if ready != wake:
                tails[ready], output = (tails[ready] + data)[-TAIL:], output - len(data)
                if not data:
                    open_pipes.remove(ready)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == pid:
                code = os.waitstatus_to_exitcode(ended[1])
                return str(code if code >= 0 else 128 - code)
        if output < 0:
            return "output"
        if time.monotonic() > next_poll:
            next_poll = time.monotonic() + POLL_SECONDS
            if memory_used(memory) > memory:
                return "memory"


def kill_all() -> None:
    try:
        while True:
            os.kill(-1, _signal.SIGKILL)
            os.wait()
    except (ProcessLookupError, ChildProcessError):
        pass


def announce(port: int) -> None:
    host = _socket.socket(fileno=os.dup(0))
    if port:
        listener = _socket.socket()
        listener.bind(("127.0.0.1", port))
        listener.listen(128)
        descriptor = listener.fileno().to_bytes(4, sys.byteorder)
        host.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptor)])
    else:
        host.send(b".")


def main() -> None:
    with open(int(sys.argv[1]), "rb") as file:
        job = marshal.loads(file.read())
    archive, disk = job["archive"], job["disk"]
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, [])
    os.umask(0o022)

    restored = os.fstat(archive).st_size > 0
    if restored and not tar(["-xpf", "-", "--no-same-owner", "--delay-directory-restore"], archive, sys.maxsize):
        sys.exit("the workspace could not be restored")
    os.ftruncate(archive, os.lseek(archive, 0, os.SEEK_SET))
    for name, content in job["files"].items():
        put(name, content)
    if restored:
        disarm(list(job["files"]))

    stdin = os.memfd_create("stdin")
    os.pwrite(stdin, job["stdin"], 0)
    (out, out_end), (err, err_end), (wake, wake_end) = os.pipe(), os.pipe(), os.pipe2(os.O_NONBLOCK)
    _signal.set_wakeup_fd(wake_end, warn_on_full_buffer=False)
    _signal.signal(_signal.SIGCHLD, lambda *_: None)
    limits = {resource.RLIMIT_NPROC: job["processes"], resource.RLIMIT_DATA: job["memory"], resource.RLIMIT_CORE: 0}
    argv = ["/usr/bin/setpriv", "--inh-caps=-all", "--ambient-caps=-all", "/bin/bash", "-c", job["command"]]
    announce(job["port"])
    pid = spawn(argv, job["env"], [stdin, out_end, err_end], limits)
    os.close(out_end)
    os.close(err_end)

    tails = {out: b"", err: b""}
    ending = watch(pid, wake, tails, job["memory"], job["output"])
    kill_all()
    for pipe in tails:
        os.set_blocking(pipe, False)
        with open(pipe, "rb") as rest:
            tails[pipe] = (tails[pipe] + (rest.read() or b""))[-TAIL:]
    if job["keep"]:
        left_out = ["--anchored", "--no-wildcards", *(f"--exclude=./{name}" for name in job["leave_out"])]
        if not tar(["-cf", "-", "--format=posix", "--sparse", *left_out, "."], archive, 2 * disk):
            os.ftruncate(archive, 0)
            ending = "disk"
    with open(0, "wb") as host:
        host.write(b"%s %d\n%s%s" % (ending.encode(), len(tails[out]), tails[out], tails[err]))
    os._exit(0)


if __name__ == "__main__":
    main()

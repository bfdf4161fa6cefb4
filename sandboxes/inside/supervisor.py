"""The first process of a job: lay out the workspace, run the command within its limits, report.

Under bubblewrap we are process 1, which the kernel shields from the command's signals. We keep one
capability, to read and replace files whatever their modes, and the command has none. Under Docker we
are root, and the command is the user that it was meant to be.

This runs twice for every rollout, so it imports only what loads in a millisecond.
"""

import _signal  # type: ignore[import-not-found]
import marshal
import os
import sys
import time

from .frames import ARCHIVE, CHUNK, ENDED, STARTED, STDERR, STDOUT, TAIL, TIME_UP
from .processes import adopt_orphans, kill_descendants, memory_used, spawn
from .tunnel import Tunnel, receive, send
from .workspace import disarm, make_folder, nameless_file, put, remove

POLL_SECONDS = 0.1
BASH, TAR = "/bin/bash", "/bin/tar"


def identify(job: dict) -> "list[int]":
    """The uid, gid and further groups of `user[:group]`, by the image's own tables."""
    if not job["user"]:
        return []
    import grp
    import pwd

    name, _, group = job["user"].partition(":")
    entry = next((user for user in pwd.getpwall() if name in (user.pw_name, str(user.pw_uid))), None)
    if not entry and not name.isdigit():
        sys.exit(f"the image has no user {name}")
    if entry and job["whole"]:
        os.environ.update(HOME=entry.pw_dir, USER=entry.pw_name)
    gid = (int(group) if group.isdigit() else grp.getgrnam(group).gr_gid) if group else entry.pw_gid if entry else 0
    return [entry.pw_uid, gid, *os.getgrouplist(entry.pw_name, gid)] if entry else [int(name), gid]


def lay_out(job: dict, archive: bytes, owner: "tuple[int, int]") -> None:
    for folder in job["clear"]:
        if os.path.isdir(os.path.dirname(folder)) and not os.path.islink(os.path.dirname(folder)):
            remove(folder)
    for folder in (*job["folders"], *job["clear"]):
        make_folder(folder, owner)
    remove(job["python"])
    os.symlink(sys.executable, job["python"])
    if not os.path.isdir(job["workdir"]):
        make_folder(job["workdir"], owner)
    os.chdir(job["workdir"])
    if archive:
        stream, end = os.pipe()
        pid = spawn([TAR, "-xpf", "-", "--numeric-owner", "--delay-directory-restore"], {}, [stream, 2], [], 0)
        os.close(stream)
        with open(end, "wb") as pipe:
            pipe.write(archive)
        if os.waitpid(pid, 0)[1]:
            sys.exit("the workspace could not be restored")
    for name, content in job["files"].items():
        put(name, content, owner)
    if archive and job["disarm"]:
        disarm(list(job["files"]))


def watch(job: dict, pid: int, wake: int, tails: "dict[int, bytes]", tunnel: Tunnel) -> str:
    """Wait for the command. Returns its exit status, or the name of the limit that it went over."""
    pipes, output, next_poll = list(tails), 0, time.monotonic() + POLL_SECONDS
    while output <= job["output"]:
        for ready in tunnel.wait([0, wake, *pipes], POLL_SECONDS):
            if ready == 0:
                kind, channel, payload = receive()
                if kind == TIME_UP:
                    return "time"
                tunnel.handle(kind, channel, payload)
                continue
            data = os.read(ready, 1 << 16)
            if ready != wake:
                tails[ready], output = (tails[ready] + data)[-TAIL:], output + len(data)
            if not data:
                pipes.remove(ready)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == pid:
                code = os.waitstatus_to_exitcode(ended[1])
                return str(code if code >= 0 else 128 - code)
        if time.monotonic() > next_poll:
            next_poll = time.monotonic() + POLL_SECONDS
            if memory_used(job["memory"], job["in_memory"]) > job["memory"]:
                return "memory"
    return "output"


def run(job: dict, user: "list[int]") -> str:
    env = dict(os.environ, **job["env"])
    env["PATH"] = ":".join([*job["path"], env.get("PATH", "/usr/bin:/bin")])
    env["WORKSPACE"] = os.getcwd()
    put(job["env_file"], "".join(f"{name}={value}\0" for name, value in env.items()).encode(), (-1, -1))
    stdin = nameless_file()
    os.pwrite(stdin, job["stdin"], 0)
    (out, out_end), (err, err_end), (wake, wake_end) = os.pipe(), os.pipe(), os.pipe2(os.O_NONBLOCK)
    for descriptor in (stdin, out, err) if user else ():  # or /dev/stdout could not be opened
        os.fchown(descriptor, *user[:2])
    _signal.set_wakeup_fd(wake_end, warn_on_full_buffer=False)
    _signal.signal(_signal.SIGCHLD, lambda *_: None)
    shed = [] if user else ["/usr/bin/setpriv", "--inh-caps=-all", "--ambient-caps=-all"]
    tunnel, tails = Tunnel(job["ports"]), {out: b"", err: b""}
    send(STARTED)
    pid = spawn([*shed, BASH, "-c", job["command"]], env, [stdin, out_end, err_end], user, job["processes"])
    os.close(out_end)
    os.close(err_end)
    ending = watch(job, pid, wake, tails, tunnel)
    if not (job["keep_services"] and ending.isdigit()):
        kill_descendants()
    for kind, pipe in ((STDOUT, out), (STDERR, err)):
        os.set_blocking(pipe, False)
        with open(pipe, "rb", closefd=False) as rest:
            send(kind, 0, (tails[pipe] + (rest.read(1 << 20) or b""))[-TAIL:])
    for pipe in tails if job["keep_services"] else ():  # a service that prints must not meet a closed pipe
        os.set_blocking(pipe, True)
        null = os.open(os.devnull, os.O_WRONLY)
        spawn(["/bin/cat"], {}, [pipe, null, null], [], 0)
    return ending


def send_workspace(limit: int) -> bool:
    archive, end = os.pipe()
    argv = [TAR, "-cf", "-", "--format=posix", "--sparse", "--numeric-owner", "."]
    pid = spawn(argv, {}, [2, end], [], 0)
    os.close(end)
    with open(archive, "rb") as stream:
        while limit > 0 and (chunk := stream.read(CHUNK)):
            send(ARCHIVE, 0, chunk)
            limit -= len(chunk)
    return not os.waitpid(pid, 0)[1] and limit > 0


def main() -> None:
    job = marshal.loads(receive()[2])
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, [])
    os.umask(0o022)
    if os.getpid() != 1:
        adopt_orphans()
    for program in (BASH, TAR) if job["archive_limit"] else (BASH,):  # or it would pass for the agent's failure
        if not os.access(program, os.X_OK):
            sys.exit(f"it has no {program}")
    user = identify(job)
    lay_out(job, receive()[2], (user[0], user[1]) if user else (-1, -1))
    ending = run(job, user)
    for name in job["leave_out"]:
        remove(name)
        while name := os.path.dirname(name):
            if os.path.isdir(name) and not os.path.islink(name) and not os.listdir(name):
                os.rmdir(name)
    if job["archive_limit"] and not send_workspace(job["archive_limit"]):
        ending = "disk"
    send(ENDED, 0, ending.encode())
    while receive()[0] != ENDED:  # to leave with input unread would reset the line, and lose the report
        pass
    os._exit(0)

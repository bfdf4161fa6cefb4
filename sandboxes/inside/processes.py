"""The supervisor's work on processes."""

import _signal  # type: ignore[import-not-found]
import os


def spawn(argv: "list[str]", env: "dict[str, str]", streams: "list[int]", user: "list[int]", processes: int) -> int:
    """`user` is a uid, a gid and further groups, or empty to stay as we are."""
    pid = os.fork()
    if pid:
        return pid
    try:
        import resource

        for number, descriptor in enumerate(streams):
            os.dup2(descriptor, number)
        os.closerange(3, 1 << 16)
        for name in (_signal.SIGPIPE, _signal.SIGXFSZ):
            _signal.signal(name, _signal.SIG_DFL)
        with open("/proc/self/oom_score_adj", "wb") as score:  # if memory runs short, this goes first
            score.write(b"1000")
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if processes:
            most = resource.getrlimit(resource.RLIMIT_NPROC)[1]
            resource.setrlimit(resource.RLIMIT_NPROC, (processes if most < 0 else min(processes, most),) * 2)
        if user:
            os.setgroups(user[1:])
            os.setgid(user[1])
            os.setuid(user[0])
        os.execve(argv[0], argv, env)
    except OSError as error:
        os.write(2, f"{argv[0]}: {error}".encode())
    finally:
        os._exit(127)


def adopt_orphans() -> None:
    """Where we are not process 1: whatever the command starts stays our descendant, and cannot trace us."""
    import ctypes

    set_child_subreaper, set_dumpable = 36, 4
    ctypes.CDLL(None).prctl(set_child_subreaper, 1, 0, 0, 0)
    ctypes.CDLL(None).prctl(set_dumpable, 0, 0, 0, 0)


def kill_descendants() -> None:
    try:
        while True:
            us = os.getpid()
            for pid in [-1] if us == 1 else [p for p in _pids() if number_in(f"/proc/{p}/status", b"\nPPid:") == us]:
                os.kill(pid, _signal.SIGKILL)
            os.wait()
    except (ProcessLookupError, ChildProcessError):
        pass


def _pids() -> "list[int]":
    return [int(name) for name in os.listdir("/proc") if name.isdigit() and int(name) != os.getpid()]


def memory_used(limit: int, folders: "list[str]") -> int:
    """Resident pages overstate what forked processes share, so a sum over the limit is taken again.

    The `folders` are in memory, and their size limit does not cover the inodes of empty files.
    """
    pids = _pids()
    inodes = sum(info.f_files - info.f_ffree for info in map(os.statvfs, folders)) * 1024
    resident = sum(number_in(f"/proc/{pid}/status", b"VmRSS:") for pid in pids) * 1024
    if inodes + resident <= limit:
        return inodes + resident
    shares = (number_in(f"/proc/{pid}/smaps_rollup", b"\nPss:") for pid in pids)  # unreadable across users
    return inodes + 1024 * sum(pss or number_in(f"/proc/{pid}/status", b"RssAnon:") for pid, pss in zip(pids, shares))


def number_in(path: str, label: bytes) -> int:
    try:
        with open(path, "rb") as file:
            return int(file.read().rpartition(label)[2].split()[0])
    except (OSError, ValueError, IndexError):  # the process has just gone
        return 0

"""Run the real command line. Whatever starts Ray gets a network of its own, with nothing but loopback."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

ARBORL = [sys.executable, str(Path(__file__).parent.parent / "launch.py")]


def isolated(*command):
    """Each program replaces the one before, so the process that is started ends up as `command`."""
    as_user = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
    script = 'PATH="$PATH:/usr/sbin" ip link set lo up && exec setpriv --inh-caps=-all --ambient-caps=-all "$@"'
    return ["unshare", "--net", *as_user, "sh", "-c", script, "isolated", *map(str, command)]


def start(folder, *arguments, program=ARBORL, env=None, **streams):
    env = os.environ | {"HF_HUB_OFFLINE": "1"} | (env or {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return psutil.Popen(isolated(*program, *arguments), cwd=folder, env=env, **pipes | streams)


def arborl(folder, *arguments, status=0, seconds=380, **options):
    process = start(folder, *arguments, **options)
    try:
        out, err = process.communicate(timeout=seconds)
    finally:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    assert process.returncode == status and "Traceback" not in err, out + err
    return out + err if status else out


def exported(folder, run="run"):
    return [json.loads(line) for line in arborl(folder, "export", run).splitlines()]


def until(condition, what, seconds=200, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what() if callable(what) else what}"
        time.sleep(pause)
    return found


def until_gone(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    until(lambda: not any(map(is_alive, processes)), lambda: f"{list(filter(is_alive, processes))} to go", 15)


def named(job, text):
    """The job's descendants whose command line starts with `text`."""

    def matches(process):
        with suppress(psutil.NoSuchProcess):
            return " ".join(process.cmdline()).startswith(text)

    return list(filter(matches, job.children(recursive=True)))


def actor(job, name):
    return next(iter(named(job, f"ray::{name}")), None)

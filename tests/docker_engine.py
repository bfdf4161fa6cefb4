"""A Docker engine of the tests' own, with no network, and a small Debian image made without a registry."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import docker
import pytest

from tests.jobs import until
from trees.storage import CACHE

IMAGE = "arborl-test-base:latest"
NO_NETWORK = ["--bridge=none", "--iptables=false", "--ip-forward=false", "--ip-masq=false"]


@contextmanager
def private_engine():
    dockerd = shutil.which("dockerd", path=os.environ["PATH"] + ":/usr/sbin")
    if not dockerd or os.geteuid():
        assert not os.environ.get("CI"), "CI must run the Docker tests"
        pytest.skip("the Docker tests need root, dockerd and debootstrap")
    folder = Path(tempfile.mkdtemp(prefix="dockerd-", dir="/tmp"))
    url = f"unix://{folder}/socket"
    (folder / "daemon.json").write_text("{}")
    places = [f"--data-root={folder}/data", f"--exec-root={folder}/exec", f"--pidfile={folder}/pid", f"--host={url}"]
    with open(folder / "log", "w") as log:
        command = ["unshare", "--net", "--mount", dockerd, *NO_NETWORK, *places, f"--config-file={folder}/daemon.json"]
        engine = subprocess.Popen(command, stdout=log, stderr=log)

    def connect():
        with suppress(docker.errors.DockerException):
            return docker.DockerClient(url)

    try:
        client = until(connect, (folder / "log").read_text, 60)
        client.api.import_image(str(_base_archive()), *IMAGE.split(":"), changes=["CMD /bin/bash"])
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("DOCKER_HOST", url)
            yield client
    finally:
        engine.terminate()
        engine.wait(60)
        shutil.rmtree(folder, ignore_errors=True)


def _base_archive():
    archive = CACHE / "test-base.tar"
    if not archive.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            env = os.environ | {"PATH": os.environ["PATH"] + ":/usr/sbin"}
            debootstrap = ["debootstrap", "--variant=minbase", "--include=git,python3", "bookworm", f"{scratch}/root"]
            subprocess.run(["unshare", "--mount", *debootstrap], check=True, env=env, stdout=subprocess.DEVNULL)
            tar = ["tar", "-cf", f"{scratch}/base.tar", "--exclude=./var/cache/apt", "-C", f"{scratch}/root", "."]
            subprocess.run(tar, check=True)
            Path(scratch, "base.tar").rename(archive)
    return archive

"""The README's own commands, against machines with real sshd and a local S3 server, with no route out."""

import json
import logging
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from campaign.ledger import Ledger
from tests.actors.test_job import write_campaign
from tests.browser import open_page
from tests.hosts import SUBNET, Host, make_bridge, sh
from tests.jobs import isolated, until

ROOT = Path(__file__).parents[2]
S3 = {"AWS_ENDPOINT_URL": f"http://{SUBNET}.1:9000", "AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b", "AWS_DEFAULT_REGION": "us-east-1"}  # fmt: skip
VENV = Path(sys.prefix).resolve()
RUN = "s3://my-bucket/my-run"


def readme_command(start):
    return re.search(rf"^({start}.*?)\s*(#.*)?$", (ROOT / "README.md").read_text(), re.MULTILINE)[1]


def listening(host, port):
    with suppress(OSError), socket.create_connection((host, port), 1):
        return True


class Cluster(ExitStack):
    def __init__(self, folder, numbers):
        super().__init__()
        env = S3 | {"ARBORL_VENV": VENV, "ARBORL_CACHE": "/tmp/cache", "HF_HUB_OFFLINE": "1"}
        self.hosts = [Host(folder, n, folder / "key", env, {Path(sys.base_prefix), VENV}) for n in numbers]
        for host in self.hosts:
            self.callback(host.lose)
        head, *workers = (host.address for host in self.hosts)
        config = (
            (ROOT / "cluster.yaml")
            .read_text()
            .replace("HEAD_ADDRESS", head)
            .replace("WORKER_ADDRESS", ", ".join(workers))
        )
        config = config.replace("ubuntu\n", f"root\n  ssh_private_key: {folder}/key\n").replace(
            "name: arborl", f"name: at{numbers[0]}"
        )
        Path("cluster.yaml").write_text(config)
        sh(readme_command("ray up") + " --yes")
        self.spawn("exec " + readme_command("ray dashboard").removesuffix("&"))
        until(lambda: len(self.nodes()) == len(self.hosts), "the nodes to join")

    def spawn(self, command, **options):
        process = subprocess.Popen(command, shell=True, start_new_session=True, **options)
        self.callback(process.wait)
        self.callback(lambda: process.poll() is None and os.killpg(process.pid, 9))
        return process

    def submit(self, more):
        return self.spawn(f"{readme_command('ray job submit')} {more}")

    def nodes(self):
        with suppress(OSError):
            return [node for node in self.get("api/v0/nodes") if node["state"] == "ALIVE"]
        return []

    def get(self, path):
        return json.loads(read(f"http://127.0.0.1:8265/{path}"))["data"]["result"]["result"]


def token():
    return Path("~/.ray/auth_token").expanduser().read_text().strip()


def read(url):
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token()}"})
    return urllib.request.urlopen(request, timeout=30).read()


def look_at_the_dashboard(cluster):
    head = cluster.hosts[0].address
    assert not listening(head, 8265)
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen("http://127.0.0.1:8265/api/jobs/")
    names = {actor["name"].partition("@")[0] for actor in cluster.get("api/v0/actors")}
    assert {"SandboxActor", "ProxyActor", "EngineActor", "RewardActor", "TreeAssembler", "Learner"} <= names
    assert any(re.fullmatch(r"SandboxActor.*\.run", task["name"]) for task in cluster.get("api/v0/tasks?limit=2000"))
    assert "Learner.update" in {task["name"] for task in cluster.get("api/v0/tasks?limit=10000")}
    until(lambda: b"ray_arborl_train_reward" in read(f"http://{head}:8080"), "our metrics", 60)
    with open_page("http://127.0.0.1:8265/#/actors", extra_http_headers={"Authorization": f"Bearer {token()}"}) as page:
        page.get_by_text("ProxyActor").first.wait_for()
        page.screenshot(path=Path(tempfile.gettempdir(), "arborl-dashboard.png"))


def scenario(folder):
    from moto.server import ThreadedMotoServer

    os.environ.update(
        S3, HOME=str(folder), PATH=f"{sys.prefix}/bin:{os.environ['PATH']}:/usr/sbin", RAY_TMPDIR=str(folder)
    )
    os.environ.update(RAY_AUTH_MODE="token", RAY_USAGE_STATS_ENABLED="0")
    os.environ.pop("ARBORL_CACHE", None)
    logging.getLogger("werkzeug").disabled = True
    make_bridge()
    ThreadedMotoServer(f"{SUBNET}.1", 9000, verbose=False).start()
    ledger = Ledger.at(RUN)
    ledger.folder.fs.mkdir("my-bucket")
    sh(f"ssh-keygen -q -t ed25519 -N '' -f {folder}/key; mkdir {folder}/checkout")
    sh(f"cd {ROOT} && git ls-files -co --exclude-standard | tar -cT - | tar -xC {folder}/checkout")
    os.chdir(write_campaign(folder / "checkout"))
    ledger.folder.fs.put("model", "my-bucket/model", recursive=True)
    Path("my.yaml").write_text(
        Path("c.yaml").read_text().replace("model: model", "model: s3://my-bucket/model") + "sandbox: {slots: 3}\n"
    )
    sh(readme_command("ray get-auth-token") + " >/dev/null")

    def nodes_of(steps):
        return {ledger.rollout(name).node for step in steps for name in ledger.update(step).rollouts}

    with Cluster(folder, [2, 3]) as cluster:
        assert cluster.submit("run_dir=runs/here").wait() and cluster.submit("run_dir=/tmp/unshared").wait()
        job = cluster.submit("steps=20")
        until(
            lambda: job.poll() is not None or (ledger.step() and len(nodes_of(range(1, ledger.step() + 1))) == 2),
            "both hosts",
        )
        look_at_the_dashboard(cluster)
        cluster.hosts[1].lose()
        assert ledger.step() < 19 and job.wait() == 0
        assert ledger.step() == 20 and nodes_of([20]) == {cluster.hosts[0].address}
        job = cluster.submit("steps=80")
        until(lambda: job.poll() is not None or ledger.step() >= 22, "two more updates")
        (running,) = (one for one in json.loads(read("http://127.0.0.1:8265/api/jobs/")) if one["status"] == "RUNNING")
        sh(f"ray job stop --address http://127.0.0.1:8265 {running['submission_id']}")
        stopped = ledger.step()
        assert ledger.checkpoints.steps()[-1] == stopped and ledger.lock.live() is None
        job = cluster.submit("steps=80")
        until(lambda: job.poll() is not None or ledger.step() >= stopped + 3, "three more updates")
    finished = {name: ledger.rollout(name).seconds for name in ledger.rollout_ids()}  # the head has gone too

    with Cluster(folder, [4]) as cluster:
        last = ledger.step() + 2
        assert cluster.submit(f"steps={last}").wait() == 0
        sh(readme_command("ray down") + " --yes")
        until(lambda: not listening(cluster.hosts[0].address, 6379), "Ray to stop", 60)
    assert ledger.checkpoints.steps()[-1] == last and finished == {
        name: ledger.rollout(name).seconds for name in finished
    }
    trained = [name for step in range(1, last + 1) for name in ledger.update(step).rollouts]
    assert len(set(trained)) == len(trained) == 9 * last


def test_a_run_survives_the_loss_of_a_worker_and_then_of_its_head():
    assert os.geteuid() == 0, "the machines are made of namespaces, which takes root"
    folder = tempfile.mkdtemp(prefix="arborl-", dir="/var/tmp")  # each machine has a /tmp of its own
    try:
        subprocess.run(isolated(sys.executable, "-m", __name__, folder), check=True, cwd=ROOT)
    finally:
        shutil.rmtree(folder)


if __name__ == "__main__":
    scenario(Path(sys.argv[1]))

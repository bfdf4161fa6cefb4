"""Kill each kind of actor, and the whole job, a hundred times at seeded moments of one run."""

import random
import shutil
import time
from collections import Counter
from contextlib import suppress

import psutil

from campaign.ledger import Ledger
from tests.actors.test_job import write_campaign
from tests.jobs import actor, arborl, exported, start, until, until_gone

ACTORS = ["SandboxActor", "ProxyActor", "RewardActor", "TreeAssembler", "EngineActor", "Learner"]
VICTIMS = (
    ACTORS[:4] * 18 + ACTORS[4:] * 8 + ["the job"] * 6 + ["the job, in a checkpoint", "Learner, in a checkpoint"] * 3
)
CAMPAIGN = "train", "c.yaml", "eval_every=10", "learner.checkpoint_minutes=0.05", "keep_rollouts=9999"


def test_a_hundred_kills_lose_nothing_and_a_replay_reaches_the_same_weights(tmp_path):
    folder, draws = write_campaign(tmp_path), random.Random(0)
    ledger, finished, processes, job, kills = Ledger(folder / "run"), {}, set(), None, Counter()

    def writing():
        return any(ledger.checkpoints.folder.glob(".partial*"))

    def is_running():
        assert job.poll() is None, (folder / "log").read_text()[-3000:]
        return True

    with open(folder / "log", "w") as log:
        for number, victim in enumerate(draws.sample(VICTIMS, len(VICTIMS))):
            job, step = job or start(folder, *CAMPAIGN, "steps=9999", stdout=log, stderr=log), ledger.step()
            if number % 5 == 0:  # the other kills fall into the recovery from earlier ones
                until(lambda step=step: is_running() and ledger.step() > step, "an update")
            time.sleep(draws.uniform(0, 1))
            name = victim.partition(",")[0]
            target = job if name == "the job" else until(lambda n=name, j=job: is_running() and actor(j, n), name)
            if "checkpoint" in victim:
                until(lambda: is_running() and not writing(), "the debris to go")
                until(lambda: is_running() and writing(), "a checkpoint", pause=0.001)
                target = job if name == "the job" else actor(job, name)
            processes.update(job.children(recursive=True))
            with suppress(psutil.NoSuchProcess):
                target.kill()
                kills[victim] += 1
                until_gone([target])
            if target is job:
                job = job.wait() and None
                until_gone(processes)
            for path in ledger.folder.glob("rollouts/*/*.msgpack"):
                finished.setdefault(path, path.read_bytes())
        if job:
            processes.update(job.children(recursive=True))
            job.kill()
            job.wait()
    until_gone(processes)
    steps = 4 * (ledger.step() // 4 + 2)  # whole epochs
    arborl(folder, *CAMPAIGN, f"steps={steps}")

    assert kills.total() >= 100 and all(path.read_bytes() == content for path, content in finished.items())
    rollouts = exported(folder)
    trained = [rollout for rollout in rollouts if rollout["split"] == "train" and rollout["step"]]
    print(dict(kills), steps, "updates", Counter(rollout["outcome"] for rollout in rollouts))
    assert Counter(rollout["task"] for rollout in trained) == {str(task): 3 * steps // 4 for task in range(12)}
    assert sorted(r["id"] for r in trained) == sorted(
        n for step in range(steps) for n in ledger.update(step + 1).rollouts
    )
    assert {rollout["outcome"] for rollout in rollouts} <= {"completed", "fault"}
    for rollout in (rollout for rollout in rollouts if rollout["reward"] is not None):
        versions = {version for call in rollout["calls"] for version in call["versions"]}
        allowed = {rollout["step"]} if rollout["split"] == "eval" else {rollout["step"] - 2, rollout["step"] - 1}
        assert versions <= allowed, rollout["id"]

    weights = (ledger.checkpoints.path(steps) / "model.safetensors").read_bytes()
    shutil.rmtree(ledger.checkpoints.folder)
    assert f"{steps} are replayed" in arborl(folder, *CAMPAIGN, f"steps={steps}")
    assert (ledger.checkpoints.path(steps) / "model.safetensors").read_bytes() == weights

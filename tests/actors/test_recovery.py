"""Actors die under a running campaign, and it is stopped by signals."""

import re
import signal

import pytest

from campaign.ledger import Ledger
from tests.actors.test_job import AGENT, write_campaign
from tests.jobs import actor, arborl, exported, named, start, until, until_gone

CAMPAIGN = "train", "c.yaml", "eval_tasks=", "steps=999", "tasks_per_step=1"


@pytest.fixture
def folder(tmp_path):
    """The agent has no retries of its own, and pauses before each call."""
    (write_campaign(tmp_path) / "agent.py").write_text(
        AGENT.replace("    body =", "    os.system('sleep 0.4')\n    body =")
    )
    return tmp_path


def test_a_run_goes_on_whichever_actor_dies_and_sigterm_saves_it(folder):
    ledger, job = Ledger(folder / "run"), start(folder, *CAMPAIGN)
    for name in ("ProxyActor", "EngineActor", "SandboxActor", "RewardActor", "TreeAssembler", "Learner", None):
        step = ledger.step()
        until(lambda step=step: job.poll() is not None or ledger.step() > step + 1, "two updates")
        assert job.poll() is None, job.communicate()
        until(lambda: named(job, "sleep 0.4"), "an agent")
        processes = job.children(recursive=True)
        actor(job, name).kill() if name else job.send_signal(signal.SIGTERM)
    output, errors = job.communicate(timeout=60)
    until_gone(processes)
    assert job.returncode == 1 and "with everything saved" in errors and ledger.checkpoints.steps()[-1] == ledger.step()
    assert len(re.findall(r"^\w+ died", output, re.MULTILINE)) >= 5
    for rollout in exported(folder):
        assert rollout["outcome"] in ("completed", "fault") and (
            rollout["reward"] is None or len(rollout["calls"]) >= 2
        )
        assert not rollout["step"] or all(min(call["versions"]) >= rollout["step"] - 2 for call in rollout["calls"])
    assert sum("retry" in name for name in ledger.rollout_ids()) <= 1


def test_a_run_in_a_jobs_temporary_folder_is_refused(folder):
    assert "the next job would start from nothing" in arborl(
        folder, *CAMPAIGN, "run_dir=working_dir_files/a/run", status=2
    )

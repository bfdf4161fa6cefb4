"""Whole campaigns: real Ray, real sandboxes, the real engine and learner, and a tiny model."""

import asyncio
import json
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import openai
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from campaign.ledger import Ledger
from sandboxes.job import Job
from sandboxes.sandbox import Sandbox
from sandboxes.settings import SandboxSettings
from tests.harnesses.test_presets import ADDER
from tests.jobs import ARBORL, arborl, exported, named, start, until, until_gone
from tests.models import plain_logprobs, save_tiny_model

CAMPAIGN = """
run_dir: run
model: model
tasks: tasks.jsonl
eval_tasks: tasks.jsonl
reward: reward.py:vowels
harnesses: [{name: mine, command: python3 agent.py}]
steps: 4
tasks_per_step: 3
group_size: 3
learning_rate: 1e-3
temperature: 0.8
max_new_tokens: 12
max_staleness: 1
dtype: float32
"""
AGENT = """
import json, os, sys, urllib.request
messages = [{"role": "user", "content": sys.stdin.read()}]
for _ in range(2):
    body = json.dumps({"model": "gpt-4o", "messages": messages, "temperature": 0, "seed": 1}).encode()
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    messages += [json.load(urllib.request.urlopen(request))["choices"][0]["message"], {"role": "user", "content": "More."}]
"""


def write_campaign(folder):
    save_tiny_model(folder / "model")
    (folder / "c.yaml").write_text(CAMPAIGN)
    (folder / "agent.py").write_text(AGENT)
    (folder / "reward.py").write_text(
        "def vowels(task, reply, *_): return sum(map(reply.count, 'aeiou')) + len(reply) / 99"
    )
    (folder / "tasks.jsonl").write_text("".join(json.dumps({"id": i, "prompt": f"Say {i}."}) + "\n" for i in range(12)))
    return folder


@pytest.fixture
def folder(tmp_path):
    return write_campaign(tmp_path)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A finished run with every checkpoint kept, and what was seen of it from outside as it ran."""
    folder = write_campaign(tmp_path_factory.mktemp("trained"))
    (folder / "home").mkdir()
    for name in ("trees.py", "proxy.py", "actors.py"):
        (folder / name).write_text("raise SystemExit('the user\\'s file shadowed ours')")
    # With an evaluation after each update, every version is sampled from, however quickly the next follows.
    keep_all = "learner.checkpoint_minutes=0", "learner.keep_checkpoints=9", "eval_every=1"
    job = start(folder, "train", "c.yaml", *keep_all, env={"HOME": str(folder / "home")})
    until(lambda: Ledger(folder / "run").step() or job.poll() is not None, "the first update")
    seen = {
        "status": json.loads(arborl(folder, "status", "run", "--json")),
        "actors": {process.cmdline()[0].split(".")[0] for process in named(job, "ray::")},
        "tables": {name: Path(f"/proc/{job.pid}/net/{name}").read_text() for name in ("tcp", "tcp6", "snmp", "snmp6")},
        "processes": job.children(recursive=True),
    }
    seen["output"], errors = job.communicate()
    assert (job.returncode, errors) == (0, ""), seen["output"]
    return folder, seen


def test_exported_logprobs_match_plain_transformers_at_every_version(trained):
    folder, _ = trained
    paths = [folder / "model", *(Ledger(folder / "run").checkpoints.path(step) for step in range(1, 5))]
    models, versions = [AutoModelForCausalLM.from_pretrained(path) for path in paths], Counter()
    for call in (call for rollout in exported(folder) for call in rollout["calls"]):
        for version in set(call["versions"]):
            expected = plain_logprobs(models[version], call["prompt_ids"], call["output_ids"], 0.8).detach().numpy()
            own = np.array(call["versions"]) == version
            np.testing.assert_allclose(np.array(call["logprobs"])[own], expected[own], atol=1e-4)
            versions[version] += 1
    assert set(versions) == {0, 1, 2, 3, 4}
    assert not torch.equal(models[0].lm_head.weight, models[4].lm_head.weight)
    assert Ledger(folder / "run").update(1).learner.sampler_gap < 1e-4


def test_the_export_holds_every_rollout_with_its_turns_joined_by_tokens(trained):
    rollouts = exported(trained[0])
    steps = {("eval", step): 12 for step in range(5)} | {("train", step): 9 for step in (1, 2, 3, 4)}
    assert Counter((rollout["split"], rollout["step"]) for rollout in rollouts) == steps
    for rollout in rollouts:
        first, second = rollout["calls"]
        before = first["prompt_ids"] + first["output_ids"]
        assert (rollout["outcome"], second["prompt_ids"][: len(before)]) == ("completed", before)
    assert len({tuple(r["calls"][0]["output_ids"]) for r in rollouts if r["group"] == "train-1-0"}) == 3


def test_the_local_ray_listens_on_loopback_contacts_nobody_and_leaves_nothing(trained):
    folder, seen = trained
    rows = [row.split() for name in ("tcp", "tcp6") for row in seen["tables"][name].splitlines()[1:]]
    listening = {row[1].split(":")[0] for row in rows if row[3] == "0A"}
    assert listening and listening <= {"0100007F", "0000000000000000FFFF00000100007F", "0" * 24 + "01000000"}
    # With no route out, each try at another host counts as OutNoRoutes, and each at a local name server as NoPorts.
    lines = [line.split() for line in seen["tables"]["snmp"].splitlines()]
    counts = {
        name: n
        for names, numbers in zip(lines[::2], lines[1::2], strict=True)
        for name, n in zip(names, numbers, strict=True)
    }
    counts |= dict(line.split() for line in seen["tables"]["snmp6"].splitlines())
    assert [counts[name] for name in ("OutNoRoutes", "NoPorts", "Ip6OutNoRoutes", "Udp6NoPorts")] == ["0"] * 4
    assert not list((folder / "home").iterdir())
    until_gone(seen["processes"])


def test_status_show_and_the_closing_lines(trained):
    folder, seen = trained
    names = ("SandboxActor", "ProxyActor", "EngineActor", "TreeAssembler", "RewardActor", "Learner")
    assert {f"ray::{name}" for name in names} <= seen["actors"]
    assert seen["status"]["state"] == "running" and seen["status"]["waiting_for"]
    assert "The model is in run/checkpoints/step-000004" in seen["output"] and "\x1b" not in seen["output"]
    assert arborl(folder, "status", "run").startswith("finished, 4 of 4 updates")
    assert "bottleneck: " in arborl(folder, "status", "run") and arborl(folder, "report", "run") == "run/report.html\n"
    assert any(b"train/reward" in path.read_bytes() for path in (folder / "run/tensorboard").iterdir())
    assert "* call 1: " in arborl(folder, "show", "run", "train-2-0-1")
    assert "Did you mean" in arborl(folder, "show", "run", "train-2-0-9", status=2)
    assert "not a run's folder" in arborl(folder, "status", "model", status=2)


def test_the_same_command_again_does_nothing_and_another_campaign_is_refused(trained):
    folder, _ = trained
    assert "Nothing is left to do" in arborl(folder, "train", "c.yaml")
    assert "group_size 3, and not 4" in arborl(folder, "train", "c.yaml", "group_size=4", status=2)
    assert "holds a run with model" in arborl(folder, "eval", "c.yaml", "model=run", status=2)


def test_eval_scores_a_runs_latest_weights(trained):
    folder, _ = trained
    assert "held-out after 0 updates" in arborl(
        folder, "eval", "c.yaml", "model=run", "run_dir=scores", "eval_samples=2"
    )
    rollouts, model = (
        exported(folder, "scores"),
        AutoModelForCausalLM.from_pretrained(folder / "run/checkpoints/step-000004"),
    )
    assert len(rollouts) == 24
    call = rollouts[0]["calls"][0]
    assert plain_logprobs(model, call["prompt_ids"], call["output_ids"], 0.8).tolist() == pytest.approx(
        call["logprobs"], abs=1e-4
    )


def test_ppo_with_lora_on_two_ranks_trains_a_mixture_and_resumes_on_one(folder):
    save_tiny_model(folder / "model", "qwen3_moe")
    learner = "learner={lora_rank: 4, kl: 0.1, critic_warmup: 1, minibatches: 2, pass_tokens: 20, schedule: linear}"
    campaign, ledger = ("train", "c.yaml", "algorithm=ppo", "eval_tasks=", learner), Ledger(folder / "run")
    assert "The critic is warming up" in arborl(folder, *campaign, "steps=2", "learner.cpu_ranks=2", "max_staleness=0")
    assert "resuming after update 2" in arborl(folder, *campaign, "steps=3", "max_staleness=0")
    updates = [ledger.update(step) for step in (1, 2, 3)]
    assert [update.learning_rate for update in updates] == pytest.approx([1e-3, 1e-3 / 2, 1e-3 / 3])
    assert not updates[0].learner.moved and updates[2].learner.sampler_gap < 1e-4 and updates[2].learner.kl > 0
    call = exported(folder)[-1]["calls"][1]
    merged = AutoModelForCausalLM.from_pretrained(ledger.checkpoints.path(2))
    found = plain_logprobs(merged, call["prompt_ids"], call["output_ids"], 0.8).tolist()
    assert set(call["versions"]) == {2} and found == pytest.approx(call["logprobs"], abs=1e-4)
    calls = ledger.rollout("train-3-0-0").calls
    assert sum(len(call.routes) for call in calls) == calls[-1].length - 1


def test_updates_replayed_from_the_ledger_reach_the_same_weights(trained, tmp_path):
    folder = Path(shutil.copytree(trained[0], tmp_path / "moved"))
    for step in (2, 3, 4):
        shutil.rmtree(Ledger(folder / "run").checkpoints.path(step))
    assert "3 are replayed" in arborl(folder, "train", "c.yaml")
    file = "run/checkpoints/step-000004/model.safetensors"
    assert (folder / file).read_bytes() == (trained[0] / file).read_bytes()


def test_a_run_that_is_killed_or_interrupted_resumes_and_leaves_no_process(folder):
    ledger, finished = Ledger(folder / "run"), {}
    for victim in ("the driver", "Ctrl-C"):
        job = start(folder, "train", "c.yaml", "steps=8", "eval_tasks=")
        until(ledger.folder.joinpath(f"updates/{ledger.step() + 1:06d}.json").exists, "an update")
        processes = job.children(recursive=True)
        if victim == "Ctrl-C":
            job.send_signal(signal.SIGINT)
        else:
            job.kill()
        errors = job.communicate(timeout=60)[1]
        assert victim == "the driver" or (job.returncode == 1 and "Traceback" not in errors), errors
        until_gone(processes)
        finished |= {r["id"]: r["calls"] for r in exported(folder) if r["reward"] is not None}
    arborl(folder, "train", "c.yaml", "steps=8", "eval_tasks=")
    rollouts = [rollout for rollout in exported(folder) if rollout["reward"] is not None]
    assert Counter(rollout["task"] for rollout in rollouts) == {str(i): 2 * 3 for i in range(12)}
    assert finished.items() <= {rollout["id"]: rollout["calls"] for rollout in rollouts}.items()
    assert all(r["step"] - 2 <= min(call["versions"]) for r in rollouts for call in r["calls"])


async def test_a_killed_drivers_sandboxes_go_and_anothers_stay(folder):
    other = asyncio.create_task(Sandbox(SandboxSettings()).run(Job("sleep 777", 999)))
    job = start(
        folder, "eval", "c.yaml", "harnesses=[{name: s, command: 'setsid sleep 888 & wait'}]", "sandbox.slots=4"
    )
    await asyncio.to_thread(until, lambda: len(named(job, "sleep 888")) == 4, "four sandboxes")
    assert "another arborl is running" in arborl(folder, "eval", "c.yaml", status=2)
    processes = job.children(recursive=True)
    job.kill()
    job.communicate()
    until_gone(processes)
    assert named(psutil.Process(), "sleep 777") and not other.done()
    other.cancel()
    await asyncio.wait([other])


def test_workers_find_a_judge_in_the_hub_cache_of_the_users_home(folder, monkeypatch):
    cached = folder / "home/.cache/huggingface/hub/models--acme--judge"
    save_tiny_model(cached / "snapshots" / ("a" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("a" * 40)
    (folder / "tasks.jsonl").write_text(json.dumps({"prompt": "Greet.", "checklist": ["Does it greet?"]}))
    for name in ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    arborl(folder, "eval", "c.yaml", "reward=", "judge.model=acme/judge", env={"HOME": str(folder / "home")})
    assert [rollout["outcome"] for rollout in exported(folder)] == ["completed"]


def test_check_tries_everything_and_lists_the_broken_tasks(folder):
    assert "ok: harness mine on 0: completed, 2 calls" in arborl(folder, "check", "c.yaml", "--sample=2")
    tasks = [{"verify": "true"}, {"verify": "test -f a", "solution": "touch b"}, {"score": "echo oops"}]
    (folder / "bad.jsonl").write_text("\n".join(json.dumps({"prompt": "x"} | task) for task in tasks))
    (folder / "agent.py").write_text("import nothing")
    output = arborl(folder, "check", "c.yaml", "tasks=bad.jsonl", "eval_tasks=", status=2)
    for problem in (
        "bad-1: it is solved already",
        "bad-2: its solution scores 0",
        "bad-3: its scorer fails",
        "No module",
    ):
        assert problem in output


def test_check_passes_a_harness_that_gives_up_on_a_cut_reply_and_shows_its_words(folder):
    (folder / "agent.py").write_text(AGENT + "sys.exit('cut short')")
    assert "see that the cut was the cause: the harness exited with status 1: cut short" in arborl(
        folder, "check", "c.yaml", "--sample=1", "max_new_tokens=1"
    )


def test_an_mcp_server_or_a_harness_that_cannot_start_stops_training_with_its_own_words(folder):
    (folder / "adder.py").write_bytes(ADDER)
    servers = "mcp_servers={sums: {command: python3, args: [adder.py]}, other: python3 nope.py}"
    assert "server other does not start: python3: can't open file" in arborl(
        folder, "train", "c.yaml", servers, status=2
    )
    output = arborl(
        folder, "train", "c.yaml", "eval_tasks=", "harnesses=[{name: m, command: python3 agnet.py}]", status=1
    )
    assert "no rollout of update 1 called the model" in output and "agnet.py" in output


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "launch", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=Path(__file__).parents[2])
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "export" in done.stdout and not imported & {"torch", "ray", "numpy", "pydantic"}


def test_serve_answers_the_official_sdk(folder):
    command = [*ARBORL, "serve", "model", "--port=0", "--api-key=secret"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as server:
        try:
            url, ask = (
                server.stdout.readline().split()[-1],
                {"model": "m", "messages": [{"role": "user", "content": "hi"}]},
            )
            with openai.OpenAI(base_url=url, api_key="secret") as client:
                greedy = [client.chat.completions.create(**ask, max_tokens=9, temperature=0) for _ in range(2)]
                assert greedy[0].choices == greedy[1].choices and greedy[0].usage.completion_tokens
                with pytest.raises(openai.AuthenticationError):
                    client.with_options(api_key="guess").chat.completions.create(**ask)
        finally:
            server.kill()


def test_train_refuses_a_verifier_that_its_own_solutions_do_not_satisfy(folder):
    (folder / "bad.jsonl").write_text(json.dumps({"prompt": "x", "verify": "tset -f a", "solution": "touch a"}))
    assert "its solution scores 0.0" in arborl(folder, "train", "c.yaml", "tasks=bad.jsonl", status=2)
    assert not Ledger(folder / "run").rollout_ids()

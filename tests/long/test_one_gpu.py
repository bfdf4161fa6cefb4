"""examples/one-gpu.yaml on 24 GB of a GPU, with random weights in its model's shape: no download."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from campaign.ledger import Ledger
from tests.actors.test_job import write_campaign
from tests.jobs import actor, exported, start, until
from tests.models import QWEN3_4B

pytestmark = pytest.mark.gpu
EXAMPLE = Path(__file__).parents[2] / "examples" / "one-gpu.yaml"


def test_the_example_trains_full_contexts_in_24_gb_and_outlives_its_learner(tmp_path):
    write_campaign(tmp_path)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **QWEN3_4B), dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "model")
    del model
    torch.cuda.empty_cache()
    _ballast = torch.empty(max(0, torch.cuda.mem_get_info()[0] - 24 * 10**9), dtype=torch.uint8, device="cuda")
    lines = (json.dumps({"id": i, "prompt": f"{i} " + "z" * 7500}) for i in range(12))  # a token a letter
    (tmp_path / "tasks.jsonl").write_text("\n".join(lines))
    (tmp_path / "reward.py").write_text("import random\ndef noise(*_): return random.random()")
    ours = "run_dir=run", "model=./model", "tasks=tasks.jsonl", "reward=reward.py:noise"
    harness = "harnesses=[{name: mine, command: python3 agent.py}]"
    short = "steps=4", "tasks_per_step=2", "max_new_tokens=128", "learner.checkpoint_minutes=0"

    ledger, job = Ledger(tmp_path / "run"), start(tmp_path, "train", EXAMPLE, *ours, harness, *short)
    until(lambda: job.poll() is not None or ledger.step() >= 2, "two updates", 400)
    assert job.poll() is None, job.communicate()
    actor(job, "Learner").kill()  # the engine's weights lie in its memory
    output, errors = job.communicate(timeout=400)
    print(output, *(ledger.update(step).learner for step in range(1, ledger.step() + 1)), sep="\n")
    assert job.returncode == 0 and "died. Recovering" in output, errors
    for step in range(1, 5):
        report = ledger.update(step).learner
        assert report.moved and report.sampler_gap < 0.1
    trained = [rollout for rollout in exported(tmp_path) if rollout["step"]]
    assert len(trained) == 64 and all(len(rollout["calls"][1]["prompt_ids"]) > 7500 for rollout in trained)

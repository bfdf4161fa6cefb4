"""Run folders that an earlier start, or an earlier arborl, wrote."""

import json
from dataclasses import replace

import pytest

from campaign import opening
from campaign.ledger import Ledger
from tests.campaigns import plan_of
from tests.records import rollout
from trees.errors import BadInput
from trees.model_folder import ModelFolder

IDS = "4162fddd39a3e4225e8e2392eced237f"
FIXED = {"algorithm": "grpo", "seed": 0, "tasks_per_step": 32, "group_size": 8, "max_staleness": 2, "temperature": 1.0}
IDENTITY = FIXED | {"eval_samples": 1, "model": "m", "harnesses": ["shell"], "harness weights": [1.0]}
IDENTITY |= {"learner.lora_rank": None, "warm_start": False, "tasks": IDS, "eval_tasks": IDS}
RUN = {"format": 1, "identity": IDENTITY, "evaluation_digest": "7964f6b8585757f44d16d36db17fa951"}
TASK = {"id": "a", "prompt": "p", "verify": "true"}


@pytest.mark.parametrize("purpose", ["eval", "train"])
def test_a_run_from_before_checklists_and_images_resumes_unless_they_are_turned_on(tmp_path, monkeypatch, purpose):
    monkeypatch.setattr(opening, "model_of", lambda *_: ModelFolder(tmp_path, 8))
    (ledger := Ledger(tmp_path / "run")).write_rollout(rollout(1.0, name="eval-0-0-0"))
    (ledger.folder / "run.json").write_text(json.dumps(RUN | {"revision": None, "settings": {}}))
    with pytest.raises(BadInput, match="holds a run with rig"):
        opening.open_run(plan_of(tmp_path, [TASK], "rig: true", "shell", purpose), ledger)
    opening.open_run(plan_of(tmp_path, [TASK], "", "shell", purpose), ledger)
    with pytest.raises(BadInput, match="scores for other tasks"):
        opening.open_run(plan_of(tmp_path, [TASK | {"system": "New."}], "", "shell", "eval"), ledger)


def test_a_harness_that_never_called_the_model_may_be_mended(tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "model_of", lambda *_: ModelFolder(tmp_path, 8))
    ledger = Ledger(tmp_path / "run")
    opening.open_run(plan_of(tmp_path, [TASK], "", "{name: mine, command: ./agnet}", "eval"), ledger)
    ledger.write_rollout(replace(rollout(0.0, name="eval-0-0-0"), split="eval", outcome="crashed"))
    opening.open_run(mended := plan_of(tmp_path, [TASK], "", "{name: mine, command: ./agent}", "eval"), ledger)
    assert ledger.run().evaluation_digest == mended.evaluation_digest()


def test_a_warm_start_serves_no_other_model_and_no_other_held_out_tasks(tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "model_of", lambda *_: ModelFolder(tmp_path, 8))
    plan = plan_of(tmp_path, [TASK | {"solution": "true"}], "warm_start: {tasks: tasks.jsonl}", "shell")
    opening.open_run(plan, ledger := Ledger(tmp_path / "run"))
    (tmp_path / "run/warm/checkpoints/step-000001").mkdir(parents=True)
    for change in ({"model": "other"}, {"eval_tasks": []}):
        with pytest.raises(BadInput, match=f"a warm start from before a change of {min(change)}"):
            opening.open_run(replace(plan, **change), ledger)
    opening.open_run(replace(plan, settings=plan.settings.model_copy(update={"group_size": 2})), ledger)

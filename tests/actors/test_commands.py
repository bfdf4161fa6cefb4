"""What a command does before its actors start, and after they end. No Ray is started."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

import launch
from actors import job
from campaign import opening
from campaign.file import read_campaign
from tests.campaigns import plan_of
from trees.errors import Failure
from trees.model_folder import ModelFolder

TASKS = [{"prompt": "Go.", "verify": "test -f a", "solution": "touch a"}]
WARM = "warm_start: {tasks: tasks.jsonl}"


@pytest.fixture
def served(monkeypatch):
    """Runs a plan, and returns the name of the model that its actors were given."""
    models = []
    monkeypatch.setattr(opening, "model_of", lambda *_: ModelFolder(Path("cold"), 8))
    monkeypatch.setattr(job, "warm_model", lambda _, setup: replace(setup.model, path=Path("warm")))
    monkeypatch.setattr(job, "_run_actors", lambda _, setup, *__: models.append(setup.model.path.name))

    def served(plan):
        with pytest.raises(Failure, match="stopped after update 0"):
            job.run_campaign(plan)
        return models.pop()

    return served


@pytest.mark.parametrize(("purpose", "model"), [("train", "warm"), ("eval", "cold"), ("rig", "cold")])
def test_only_training_makes_a_warm_start(tmp_path, served, purpose, model):
    assert served(plan_of(tmp_path, TASKS, WARM, "shell", purpose)) == model


def test_an_evaluation_in_the_folder_of_a_warm_start_scores_that(tmp_path, served):
    (tmp_path / "runs/c/warm/checkpoints/step-000001").mkdir(parents=True)
    assert served(plan_of(tmp_path, TASKS, WARM, "shell", "eval")) == "warm"


def test_an_evaluation_may_make_the_run_that_a_warm_start_will_take(tmp_path, served):
    assert served(plan_of(tmp_path, TASKS, "run_dir: hosted\nwarm_start: {runs: hosted}", "shell", "eval")) == "cold"


def test_a_run_removes_only_the_weights_that_it_wrote(tmp_path, served):
    for name in ("mine", "version-3-0a1b2c"):
        (tmp_path / "weights" / name).mkdir(parents=True)
    served(plan_of(tmp_path, TASKS, "run_dir: .", "shell"))
    assert [path.name for path in (tmp_path / "weights").iterdir()] == ["mine"]


@pytest.mark.parametrize(("arguments", "folder"), [([], "runs/demo"), (["run_dir=other"], "other")])
def test_the_demo_runs_beside_its_files_and_a_copy_of_them_in_a_folder_of_its_own(
    tmp_path, monkeypatch, arguments, folder
):
    def run_campaign(plan):
        raise Failure(plan.settings.run_dir.resolve())

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(job, "run_campaign", run_campaign)
    assert CliRunner().invoke(launch.app, ["train", *arguments]).exception.args == (tmp_path / folder,)
    copy = shutil.copytree(tmp_path / folder / "inputs", tmp_path / "mine")
    assert read_campaign(copy / "campaign.yaml").settings.run_dir == copy / "runs/campaign"

import multiprocessing
import os

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from learner.batch import build_batch
from learner.checkpoints import Checkpoints
from learner.settings import LearnerSettings
from learner.state import load_trainer, save_trainer
from tests.models import plain_logprobs, save_tiny_model
from tests.records import random_rollouts
from trees.model_folder import ModelFolder

FILES = ["a", "b", "c"]


def save(checkpoints, step, stop_after=None, stop=None):
    with checkpoints.writing(step, keep=1) as folder:
        for name in FILES:
            (folder / name).write_text(str(step))
            if name == stop_after:
                stop()


def fill_disk():
    raise OSError(28, "No space left on device")


def contents(checkpoints):
    return {step: [(checkpoints.path(step) / name).read_text() for name in FILES] for step in checkpoints.steps()}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_crash_or_a_full_disk_after_any_file_leaves_the_last_checkpoint_whole(tmp_path, name):
    checkpoints = Checkpoints(tmp_path)
    save(checkpoints, 1)
    with pytest.raises(OSError):
        save(checkpoints, 2, name, fill_disk)
    crash = multiprocessing.get_context("fork").Process(target=save, args=(checkpoints, 2, name, lambda: os._exit(9)))
    crash.start()
    crash.join()
    assert contents(checkpoints) == {1: ["1"] * 3}
    save(checkpoints, 2)
    assert contents(checkpoints) == {2: ["2"] * 3}
    assert os.listdir(tmp_path) == ["step-000002"]


def test_a_checkpoint_loads_in_transformers_and_training_goes_on_as_if_unbroken(tmp_path):
    model = ModelFolder(save_tiny_model(tmp_path / "start"), 512, "float32")
    first, second = (build_batch(random_rollouts(np.random.default_rng(i)), 1, 999, True)[0] for i in (0, 1))
    settings = LearnerSettings(kl=0.1)
    unbroken = load_trainer(model, None, settings, 1.0)
    assert unbroken.update(first, 1e-3).kl == pytest.approx(0, abs=1e-9)
    save_trainer(unbroken, model, tmp_path / "saved")

    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert torch.equal(plain.lm_head.weight, unbroken.policy.head.weight.cpu())
    assert plain_logprobs(plain, [1, 2], [3]).isfinite().all()
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").chat_template

    resumed = load_trainer(model, tmp_path / "saved", settings, 1.0)
    assert resumed.update(second, 1e-3).kl == pytest.approx(unbroken.update(second, 1e-3).kl)
    torch.testing.assert_close(resumed.weights(), unbroken.weights(), atol=1e-5, rtol=0)

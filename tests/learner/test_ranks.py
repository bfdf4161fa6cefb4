"""Two ranks, sharded by FSDP2 over gloo, in a network of their own."""

import asyncio
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from learner import ranks
from learner.building import load_trainer
from learner.settings import LearnerSettings
from learner.state import checkpoint_of
from proxy.embedded.engine import EmbeddedEngine
from tests.jobs import isolated
from tests.learner.plain import Case, batch_for
from tests.learner.test_images import gradient_error, sampled
from tests.models import FAMILIES, save_tiny_model
from tests.records import add_call, random_rollouts, rollout
from tests.vision import save_vision_model
from trees.model_folder import ModelFolder
from trees.vision import tower
from trees.wire import pack, unpack

SETTINGS = LearnerSettings(pass_tokens=16, minibatches=2, kl=0.1)
ONE_PATH = [rollout(i, add_call([], range(5, 30), [i + 3])) for i in (0, 1)]  # so the second rank is idle
UNEVEN = [rollout(n, add_call([], [n], [6] * n, logprobs=[-6] * n)) for n in (1, 9, 90)]


def train(trainer, seed):
    trainer.update(batch_for(trainer, random_rollouts(np.random.default_rng(seed))), 1e-3)
    return trainer.weights()


def one_rank(rank, folder):
    torch.set_num_threads(1)
    ranks.join(rank, 2, f"file://{folder}/meeting", torch.device("cpu"), 60)
    # Each family meets both algorithms, one with adapters and one without. Which is which alternates.
    for number, (kind, ppo) in enumerate(product(FAMILIES, (False, True))):
        lora = {"lora_rank": 4} if (number // 2 + ppo) % 2 else {}
        for rollouts, size in (
            (random_rollouts(np.random.default_rng(number)), 11),
            (ONE_PATH, 10),
            (UNEVEN, 40 + 60 * ppo),
        ):
            settings = {"pass_tokens": size, "recompute": bool(number % 3), "kl": 0.2 * (number % 5 == 0)}
            case = Case(kind, ppo, settings | lora)
            assert max(distances := case.distances(rollouts)) < 1e-5, (case, distances)
    assert Case(settings={"pass_tokens": 11}).distances(UNEVEN, dtype=torch.bfloat16)[0] < 0.1

    short_of_memory = {"pass_tokens": 11 + rank, "recompute": bool(rank), "lora_rank": 4}
    assert max(Case(ppo=True, settings=short_of_memory).distances(UNEVEN)) < 1e-5

    tower.FOLDER = folder / "features"
    seeing, rollouts = ModelFolder(folder / "seeing", 2048, "float32"), unpack((folder / "rollouts").read_bytes())
    assert gradient_error(seeing, rollouts, pass_tokens=25) < 1e-5

    model = ModelFolder(folder / "model", 512, "float32")
    trainer = load_trainer(model, folder / "by one", SETTINGS, 1.0, critic=True)
    train(trainer, 1)
    checkpoint_of(trainer, model).write(folder / "by two")


def test_two_ranks_give_the_gradient_of_separate_sequences_and_share_checkpoints_with_one(tmp_path, features):
    seeing = save_vision_model(tmp_path / "seeing", "qwen3_vl")
    (tmp_path / "rollouts").write_bytes(pack(asyncio.run(sampled(seeing, EmbeddedEngine.load(seeing, 2048)))))
    model = ModelFolder(save_tiny_model(tmp_path / "model"), 512, "float32")
    alone = load_trainer(model, None, SETTINGS, 1.0, critic=True)
    train(alone, 0)
    checkpoint_of(alone, model).write(tmp_path / "by one")
    subprocess.run(isolated("env", "GLOO_SOCKET_IFNAME=lo", sys.executable, "-m", __name__, tmp_path), check=True)

    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "by two")
    assert len(list((tmp_path / "by two").glob("model-*.safetensors"))) == 2
    torch.testing.assert_close(dict(saved.named_parameters()), train(alone, 1), atol=2e-5, rtol=0)
    resumed = load_trainer(model, tmp_path / "by two", SETTINGS, 1.0, critic=True)
    torch.testing.assert_close(train(resumed, 2), train(alone, 2), atol=4e-5, rtol=0)


if __name__ == "__main__":
    torch.multiprocessing.spawn(one_rank, (Path(sys.argv[1]),), 2)

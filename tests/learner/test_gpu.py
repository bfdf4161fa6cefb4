"""What only a GPU can show, besides the tests that take a `device`."""

import gc
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

from learner import memory
from learner.building import build_trainer, load_trainer
from learner.masters import Masters
from learner.proof import prove_walk, sampler_gap
from learner.settings import LearnerSettings
from learner.state import checkpoint_of
from proxy.embedded.engine import EmbeddedEngine
from tests.learner.plain import Case, batch_for
from tests.models import QWEN3_4B, save_tiny_model
from tests.proxy.test_embedded import drain, request
from tests.records import add_call, random_rollouts, rollout
from trees.model_folder import ModelFolder
from trees.policy import Policy

pytestmark = pytest.mark.gpu
CUDA, ASKED = torch.device("cuda"), request("a", range(9))


def sample_on_a_shared_base(model, base, adapters):
    sampler = EmbeddedEngine.load(model, 512, 4, pickle.loads(base)).sampler
    sampler.load(1, pickle.loads(adapters))
    own = sum(parameter.nbytes for parameter in sampler.policy.model.parameters())
    return torch.cuda.memory_allocated() / own, drain(sampler, ASKED)["a"]


def test_an_engine_in_another_process_uses_the_learners_base_where_it_lies(tmp_path):
    model = ModelFolder(save_tiny_model(tmp_path, hidden_size=512, intermediate_size=2048), 512, "float32")
    trainer = load_trainer(model, None, LearnerSettings(lora_rank=4), 1.0)
    trainer.update(batch_for(trainer, random_rollouts(np.random.default_rng(0))), 1e-3)
    arguments = model, bytes(ForkingPickler.dumps(trainer.frozen_weights())), pickle.dumps(trainer.weights())
    with torch.multiprocessing.get_context("spawn").Pool(1) as pool:
        allocated, sample = pool.apply(sample_on_a_shared_base, arguments)
    assert allocated < 0.1 and sampler_gap(trainer.policy, ASKED.prompt, sample.ids, sample.logprobs, None) < 1e-3


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 4}], ids=["full", "lora"])
def test_fsdp_over_nccl_on_one_rank(tmp_path, monkeypatch, lora):
    monkeypatch.setattr(Masters, "_place", Masters._shard)
    dist.init_process_group("nccl", f"file://{tmp_path}/meeting", world_size=1, rank=0)
    try:
        case, rollouts = (
            Case("qwen3", True, {"pass_tokens": 50, "recompute": True} | lora),
            random_rollouts(np.random.default_rng(7), 60),
        )
        assert max(case.distances(rollouts, CUDA)) < 1e-5 and max(case.distances(rollouts, CUDA, torch.bfloat16)) < 0.1
        model = ModelFolder(save_tiny_model(tmp_path / "model", "qwen3_moe"), 512)
        trainer = load_trainer(model, None, LearnerSettings(**lora), 1.0)
        trainer.update(batch_for(trainer, rollouts), 1e-3)
        checkpoint_of(trainer, model).write(tmp_path / "saved")
        resumed = load_trainer(model, tmp_path / "saved", LearnerSettings(**lora), 1.0)
        torch.testing.assert_close(resumed.weights(), trainer.weights())
        assert resumed.update(batch_for(resumed, rollouts), 1e-3).moved
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(("gigabytes", "preamble", "own"), [(20, 2000, 6000), (75, 20000, 300), (75, 12000, 28000)])
def test_the_chosen_passes_fit_in_the_memory_at_hand(monkeypatch, gigabytes, preamble, own):
    """The shape of Qwen3-4B under LoRA, as if the GPU had only so much."""
    gc.collect()
    with CUDA:
        config = AutoConfig.for_model("qwen3", **QWEN3_4B)
        policy = Policy(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), 1 << 16)
    trainer = build_trainer(lambda _: policy, LearnerSettings(lora_rank=32), CUDA, torch.bfloat16)
    prove_walk(trainer.policy)
    monkeypatch.setattr(memory, "_free_bytes", lambda _: gigabytes * 1e9 - torch.cuda.memory_allocated())
    draws, count = np.random.default_rng(0), max(2, 20000 // own)
    tokens = [[*range(preamble), *draws.integers(0, 9999, own)] for _ in range(count)]
    batch = batch_for(
        trainer, [rollout(i % 2, add_call([], t[: -own // 2], t[-own // 2 :])) for i, t in enumerate(tokens)]
    )
    plan = memory.plan_passes(trainer.policy, batch.packs[0].forest)
    torch.cuda.reset_peak_memory_stats()
    report = trainer.update(batch, 1e-5)
    print(f"passes, recomputed: {plan}; {torch.cuda.max_memory_allocated() / 1e9:.1f} GB in {report.seconds:.1f} s")
    assert report.moved and torch.cuda.max_memory_allocated() < gigabytes * 1e9

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from learner import memory
from learner.batch import build_batch
from learner.settings import LearnerSettings
from learner.update import Trainer
from tests.models import plain_logprobs, tiny_model
from tests.records import add_call, random_rollouts, rollout
from trees.errors import Failure
from trees.policy import Policy
from trees.records import tokens_of


def gradient_of(model):
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters()])


def separate_gradient(model, rollouts, temperature=1.0, beta=0.0, reference=None):
    """The textbook loss, with one plain forward pass for each call."""
    losses = []
    for one in rollouts:
        rewards = np.array([other.reward for other in rollouts if other.group == one.group])
        advantage = (one.reward - rewards.mean()) / (rewards.std() + 1e-6)
        terms = []
        for i, call in enumerate(one.calls):
            if not call.dropped:
                sequence = tokens_of(one.calls, i)[: call.prompt_length], call.output_ids, temperature
                new = plain_logprobs(model, *sequence)
                old, sampled = new.detach(), torch.tensor(call.logprobs, device=model.device)
                ratio = (new - old).exp()
                loss = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage)
                if beta:
                    gap = plain_logprobs(reference, *sequence).detach() - new
                    loss = loss + beta * (gap.exp() - gap - 1)
                terms.append((old - sampled).exp().clamp(max=2) * loss)
        losses += [torch.cat(terms).mean()] if terms else []
    torch.stack(losses).mean().backward()
    return gradient_of(model)


def tree_gradient(trainer, rollouts, budget):
    for pack in build_batch(rollouts, 1, budget, keep_flat=bool(trainer.settings.kl))[0]:
        trainer.accumulate(pack)
    return gradient_of(trainer.policy.model)


def trainer_for(model, **options):
    return Trainer(Policy(model, 4096), options.pop("settings", LearnerSettings()), **options)


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("kind", ["llama", "qwen3", "qwen3_moe"])
@pytest.mark.parametrize(
    ("seed", "scale", "budget"), [(0, 6, 1), (1, 6, 40), (2, 6, 9999), (3, 60, 300), (4, 60, 9999)]
)
def test_tree_gradients_match_separate_sequences(kind, seed, scale, budget, device):
    rollouts = random_rollouts(np.random.default_rng(seed), scale)
    trainer = trainer_for(tiny_model(kind).to(device), temperature=0.7)
    trainer.chunk_size = 7
    expected = separate_gradient(tiny_model(kind).to(device), rollouts, temperature=0.7)
    assert distance(tree_gradient(trainer, rollouts, budget), expected) < 1e-5


def test_the_kl_term_matches_too(device):
    rollouts, start = random_rollouts(np.random.default_rng(5)), tiny_model(seed=1).to(device)
    expected = separate_gradient(tiny_model().to(device), rollouts, beta=0.3, reference=start)
    trainer = trainer_for(tiny_model().to(device), settings=LearnerSettings(kl=0.3), reference=Policy(start, 4096))
    assert distance(tree_gradient(trainer, rollouts, 50), expected) < 1e-5


def test_recomputation_runs_layers_twice_and_changes_nothing_even_with_dropout(monkeypatch, device):
    monkeypatch.setattr(memory, "activations_fit", lambda *_: False)
    rollouts, passes = random_rollouts(np.random.default_rng(6)), []
    trainer = trainer_for(tiny_model(attention_dropout=0.5).to(device))
    trainer.policy.model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: passes.append(1))
    expected = separate_gradient(tiny_model().to(device), rollouts)
    assert distance(tree_gradient(trainer, rollouts, 9999), expected) < 1e-5
    assert len(passes) == 2


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_bfloat16_compute_gives_nearly_the_float32_gradient(kind, device):
    rollouts = random_rollouts(np.random.default_rng(7), 60)
    found = tree_gradient(trainer_for(tiny_model(kind).to(device), dtype=torch.bfloat16), rollouts, 9999)
    assert found.dtype == torch.float32
    assert distance(found, separate_gradient(tiny_model(kind).to(device), rollouts)) < 0.05


def test_1_9_and_90_tokens_give_one_gradient_however_they_are_cut():
    rollouts = [rollout(n, add_call([], [n], [6] * n, logprobs=[-6] * n)) for n in (1, 9, 90)]
    whole, cut = (tree_gradient(trainer_for(tiny_model()), rollouts, budget) for budget in (1000, 1))
    assert distance(cut, whole) < 1e-5


def two_rollouts(logprob=-20.0):
    siblings = [rollout(i, add_call([], [1, 2], [3 + i], logprobs=[logprob])) for i in (0, 1)]
    return build_batch(siblings, 1, 100, keep_flat=False)[0]


def test_small_steps_add_up_because_master_weights_are_float32():
    trainer, packs = trainer_for(tiny_model(num_hidden_layers=1), dtype=torch.bfloat16), two_rollouts()
    row = trainer.policy.head.weight.data[4].fill_(0.02)
    for _ in range(1000):
        trainer.update(packs, 1e-6)
    assert float((row - 0.02).abs().median()) == pytest.approx(1e-3, rel=0.1)


def test_an_empty_batch_leaves_the_weights_alone_in_spite_of_momentum():
    trainer = trainer_for(tiny_model())
    trainer.update(two_rollouts(), 1e-3)
    before = trainer.policy.head.weight.clone()
    assert trainer.update((), 1e-3).grad_norm is None
    assert torch.equal(trainer.policy.head.weight, before)


def test_a_gradient_that_is_not_finite_is_never_applied():
    trainer = trainer_for(tiny_model())
    with pytest.raises(Failure, match="not finite"):
        trainer.update(two_rollouts(logprob=float("nan")), 1e-3)
    assert torch.equal(trainer.policy.head.weight, tiny_model().lm_head.weight)


def test_no_logits_are_larger_than_a_chunk():
    vocabulary, rows = 248_320, []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (vocabulary,):
                rows.append(result.numel() // vocabulary)
            return result

    shape = {"hidden_size": 8, "head_dim": 4, "num_attention_heads": 2, "num_hidden_layers": 1}
    trainer = trainer_for(tiny_model(vocab_size=vocabulary, **shape))
    prompts = np.random.default_rng(0).integers(0, vocabulary, (50, 1301))
    rollouts = [rollout(i % 2, add_call([], prompt, range(10))) for i, prompt in enumerate(prompts)]
    (pack,), _ = build_batch(rollouts, 1, 65536, keep_flat=False)
    with Watch():
        trainer.accumulate(pack)
    assert (len(pack.forest.tokens), len(pack.targets)) == (65500, 500)
    assert max(rows) == trainer.chunk_size < 150

import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from learner import held, memory, network
from learner.advantages import gae
from learner.proof import prove_walk
from learner.settings import LearnerSettings
from tests.learner.plain import Case, batch_for, trainer_for
from tests.models import FAMILIES, plain_logprobs, tiny_model
from tests.records import add_call, random_rollouts, rollout
from trees.errors import BadInput, Failure
from trees.records import as_tokens, tokens_of

LORA = pytest.mark.parametrize("lora", [{}, {"lora_rank": 4}], ids=["full", "lora"])


@LORA
@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize("ppo", [False, True], ids=["grpo", "ppo"])
@pytest.mark.parametrize(("seed", "size", "recompute"), [(0, 2, False), (1, 13, True), (2, 9999, False)])
def test_gradients_match_separate_sequences(kind, ppo, lora, seed, size, recompute, device):
    case = Case(kind, ppo, {"pass_tokens": size, "recompute": recompute} | lora)
    assert max(case.distances(random_rollouts(np.random.default_rng(seed)), device)) < 1e-5


@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.parametrize("size", [70, 300, 9999])
def test_long_paths_match_too(kind, size, device):
    assert (
        Case(kind, settings={"pass_tokens": size}).distances(random_rollouts(np.random.default_rng(3), 60), device)[0]
        < 1e-5
    )


@LORA
def test_the_kl_term_and_discounted_advantages_match_too(lora, device):
    rollouts, settings = random_rollouts(np.random.default_rng(5)), {"pass_tokens": 20, "kl": 0.3} | lora
    assert Case(settings=settings).distances(rollouts, device)[0] < 1e-5
    assert max(Case(ppo=True, settings=settings | {"gamma": 0.9, "gae_lambda": 0.8}).distances(rollouts, device)) < 1e-5


@LORA
@pytest.mark.parametrize("kind", ["llama", "qwen3", "mistral"])
@pytest.mark.parametrize("size", [50, 9999])
def test_bfloat16_compute_gives_nearly_the_float32_gradient(kind, lora, size, device):
    case = Case(kind, settings={"pass_tokens": size, "recompute": size == 50} | lora)
    assert case.distances(random_rollouts(np.random.default_rng(7), 60), device, torch.bfloat16)[0] < 0.1


@pytest.mark.parametrize("size", [1, 9, 40, 9999])
@pytest.mark.parametrize("recompute", [False, True])
def test_every_token_is_computed_once_and_again_only_to_recompute(size, recompute):
    trainer, tokens = trainer_for(pass_tokens=size, recompute=recompute, shape={"attention_dropout": 0.5}), []
    trainer.policy.body.layers[0].mlp.register_forward_pre_hook(lambda _, inputs: tokens.append(inputs[0].shape[1]))
    batch = batch_for(trainer, random_rollouts(np.random.default_rng(6)))
    assert trainer.update(batch, 0).grad_norm == pytest.approx(trainer_for().update(batch, 0).grad_norm, rel=1e-5)
    assert sum(tokens) == len(batch.packs[0].forest.tokens) * (1 + recompute) and max(tokens) <= size


def test_a_held_pass_keeps_no_masks_while_those_below_it_run(monkeypatch):
    alive, most, make = weakref.WeakSet(), [], network.forest_attention

    def watched(*arguments):
        alive.add(attention := make(*arguments))
        most.append(len(alive))
        return attention

    monkeypatch.setattr(network, "forest_attention", watched)
    trainer = trainer_for(pass_tokens=4, recompute=True)
    trainer.update(batch_for(trainer, [rollout(i, add_call([], range(5, 65), [i + 3])) for i in (0, 1)]), 0)
    assert len(most) > 15 and max(most) <= 2


def test_recomputing_brings_no_dropout_and_adapters_reach_every_linear_layer():
    """OPT's layers apply dropout themselves, and hold their feed-forward weights directly."""
    shape = {"ffn_dim": 96, "word_embed_proj_dim": 64, "dropout": 0.5}
    trainers = [trainer_for("opt", shape=shape, recompute=on, lora_rank=4) for on in (False, True)]
    batch = batch_for(trainers[0], random_rollouts(np.random.default_rng(6)))
    assert trainers[0].update(batch, 0).grad_norm == pytest.approx(trainers[1].update(batch, 0).grad_norm, rel=1e-5)
    assert any("fc1" in name for name in trainers[0].weights())


def test_passes_shrink_and_then_recompute_as_memory_runs_short(monkeypatch):
    trainer, plans = trainer_for(shape={"num_hidden_layers": 12}), []
    (pack,) = batch_for(trainer, [rollout(i, add_call([], [5] * 2000, [i])) for i in (0, 1)]).packs
    for megabytes in (9000, 900, 600):
        monkeypatch.setattr(memory, "_free_bytes", lambda _, free=megabytes: free << 20)
        plans.append(memory.plan_passes(trainer.policy, pack.forest))
    assert (
        plans[0] == (1024, False)
        and 512 <= plans[1][0] < 1024
        and [again for _, again in plans] == [False, False, True]
    )


def test_later_steps_of_a_batch_are_clipped_against_the_weights_before_the_update():
    rollouts = [rollout(i % 2, add_call([], [1, i], [3 + i, 9], logprobs=[-6, -6]), f"g{i // 2}") for i in range(4)]
    trainer, model = trainer_for(minibatches=2, epochs=3, max_grad_norm=1e9), tiny_model()
    report = trainer.update(batch_for(trainer, rollouts), 1e-3)

    def logprobs(one):
        return plain_logprobs(model, tokens_of(one.calls, 0)[:2], one.calls[0].output_ids)

    optimizer, old = (
        torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0),
        [logprobs(r).detach() for r in rollouts],
    )
    for members in [(0, 1), (2, 3)] * 3:
        optimizer.zero_grad()
        for i in members:
            ratio, advantage = (logprobs(rollouts[i]) - old[i]).exp(), 1 if i % 2 else -1
            loss = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage)
            ((old[i] + 6).exp().clamp(max=2) * loss).mean().div(2).backward()
        optimizer.step()
    assert 0 < report.clipped < 1
    torch.testing.assert_close(trainer.weights(), dict(model.named_parameters()), atol=1e-4, rtol=0)


def test_gae_on_the_worked_example():
    values, one = np.array([0.2, 0.5, 0.9], np.float32), np.ones(1, np.float32)
    assert gae(values, one, as_tokens([3]), 1, 1) == pytest.approx([0.8, 0.5, 0.1])
    assert gae(values, one, as_tokens([3]), 1, 0.5) == pytest.approx([0.525, 0.45, 0.1])


def test_what_the_agent_read_between_two_actions_is_no_step_of_gae():
    found = []
    for gap in (0, 500):
        trainer = trainer_for(critic=True, gae_lambda=0.95)
        calls = add_call(add_call([], [1], [2, 3]), [1, 2, 3, *[7] * gap], [4], parent=0)
        (pack,), _ = trainer._criticise(trainer.critic, batch_for(trainer, [rollout(1, calls)]), 0)
        found.append(pack.advantages[np.argsort(pack.order)])
    assert found[0] == pytest.approx([0.95**2, 0.95, 1]) and found[1] == pytest.approx(found[0])


def test_in_its_warm_up_the_critic_learns_and_the_policy_stays():
    trainer = trainer_for(critic=True)
    batch = batch_for(trainer, [rollout(i, add_call([], [5 + i], [3])) for i in (0, 1)])
    reports = [trainer.update(batch, 2e-4, policy_moves=False) for _ in range(40)]
    assert reports[0].value_error == 0.5 and reports[-1].value_error < 0.02 and not reports[-1].moved
    assert torch.equal(trainer.weights()["lm_head.weight"], tiny_model().lm_head.weight)


def test_schedules():
    def factors(**settings):
        return [LearnerSettings(**settings).rate_factor(step, 4) for step in (1, 2, 3, 4)]

    assert factors() == [1] * 4 and factors(schedule="linear") == [1, 0.75, 0.5, 0.25]
    assert factors(schedule="cosine", warmup_steps=2) == pytest.approx([0.5, 1, 1, 0.5])


@pytest.mark.parametrize("recompute", [False, True])
def test_the_samplers_routes_are_replayed_and_the_newest_wins_a_shared_token(recompute):
    def routed(reward, experts, version):
        (call,) = add_call([], [1, 2, 3], [4 + reward, 9], version=version)
        return rollout(reward, [replace(call, routes=np.tile(experts, (4, 2, 1)))])

    trainer = trainer_for("qwen3_moe", pass_tokens=2, recompute=recompute)
    batch = batch_for(trainer, [routed(1, [1, 0], version=1), routed(0, [1, 2], version=0)])
    (pack,) = batch.packs
    assert pack.route_conflicts == 3 and pack.routes[:, 0].tolist() == [[0, 1]] * 3 + [[1, 2], [0, 1]]
    trainer.policy.run(pack, lambda _, logprobs: logprobs.sum())
    grads = trainer.policy.body.layers[0].mlp.experts.down_proj.grad
    assert [bool(expert.any()) for expert in grads] == [True, True, True, False]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_proof_at_start_up_passes_and_catches_a_lost_gradient(dtype, device, monkeypatch):
    for kind in FAMILIES:
        prove_walk(trainer_for(kind, device, dtype).policy)
    monkeypatch.setattr(
        held._Join, "backward", lambda ctx, grad: (grad[sum(n for _, n in ctx.held.above) :], None, None)
    )
    with pytest.raises(BadInput, match="gradient on a tree differs"):
        prove_walk(trainer_for("llama", device, dtype).policy)


def two_rollouts(trainer, logprob=-20.0):
    return batch_for(trainer, [rollout(i, add_call([], [1, 2], [3 + i], logprobs=[logprob])) for i in (0, 1)])


def test_small_steps_add_up_because_master_weights_are_float32():
    trainer = trainer_for(dtype=torch.bfloat16, shape={"num_hidden_layers": 1})
    row, batch = trainer.policy.masters.trained["head.head.weight"].data[4].fill_(0.02), two_rollouts(trainer)
    for _ in range(1000):
        trainer.update(batch, 1e-6)
    assert float((row - 0.02).abs().median()) == pytest.approx(1e-3, rel=0.1)
    assert torch.equal(trainer.policy.head.head.weight[4], row.bfloat16())


def test_an_empty_batch_leaves_the_weights_alone_in_spite_of_momentum():
    trainer = trainer_for()
    trainer.update(two_rollouts(trainer), 1e-3)
    before = trainer.policy.head.head.weight.clone()
    assert not trainer.update(batch_for(trainer, [rollout(0, add_call([], [1], [2]))]), 1e-3).moved
    assert torch.equal(trainer.policy.head.head.weight, before)


def test_a_gradient_that_is_not_finite_is_never_applied():
    trainer = trainer_for()
    with pytest.raises(Failure, match="not finite"):
        trainer.update(two_rollouts(trainer, logprob=float("nan")), 1e-3)
    assert torch.equal(trainer.policy.head.head.weight, tiny_model().lm_head.weight)


def test_no_logits_are_larger_than_a_chunk():
    vocabulary, rows = 248_320, []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (vocabulary,):
                rows.append(result.numel() // vocabulary)
            return result

    shape = {
        "hidden_size": 8,
        "head_dim": 4,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
        "vocab_size": vocabulary,
    }
    trainer = trainer_for(shape=shape, pass_tokens=65536)
    prompts = np.random.default_rng(0).integers(0, vocabulary, (50, 1301))
    batch = batch_for(trainer, [rollout(i % 2, add_call([], prompt, range(10))) for i, prompt in enumerate(prompts)])
    with Watch():
        trainer.update(batch, 0)
    assert (len(batch.packs[0].forest.tokens), len(batch.packs[0].targets)) == (65500, 500)
    assert max(rows) == trainer.policy.head.chunk_size < 150

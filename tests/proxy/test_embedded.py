import asyncio
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from learner.head import Logprobs
from learner.proof import sampler_gap
from proxy.embedded.cache import PrefixCache
from proxy.embedded.engine import EmbeddedEngine
from proxy.embedded.sampler import Sampler, _draw
from proxy.engine import SampleRequest
from tests.learner.plain import batch_for, trainer_for
from tests.models import FAMILIES, plain_logprobs, save_tiny_model, tiny_model
from tests.records import add_call, only_pack, random_rollouts, rollout
from trees.errors import Failure
from trees.model_folder import ModelFolder
from trees.policy import Policy
from trees.records import as_tokens


def sampler_for(model=None, cache_tokens=8192):
    return Sampler(
        Policy(model or tiny_model(), 4096),
        cache_tokens,
        SimpleNamespace(decode=lambda ids: "".join(f"<{i}>" for i in ids)),
    )


def request(name, prompt, tokens=8, temperature=1.0, **options):
    return SampleRequest(
        str(name), as_tokens(prompt), tokens, temperature, random.Random(name).getrandbits(60), **options
    )


def drain(sampler, *requests):
    samples = {}
    for one in requests:
        sampler.add(one)
    while sampler.waiting or sampler.running:
        samples |= sampler.step()
    return samples


def assert_exact(model, asked, sample, part=slice(None), tolerance=2e-4):
    expected = plain_logprobs(model, asked.prompt, sample.ids, asked.temperature).detach().cpu().numpy()
    np.testing.assert_allclose(sample.logprobs[part], expected[part], atol=tolerance)


@pytest.mark.parametrize("seed", range(6))
def test_logprobs_are_exact_whenever_requests_join_leave_and_crowd_a_small_cache(seed, device):
    draws, kind = random.Random(seed), list(FAMILIES)[seed]
    sampler, plain = sampler_for(tiny_model(kind).to(device), cache_tokens=200), tiny_model(kind).to(device)
    asked, samples, histories = {}, {}, [[5], [6, 7, 8] * 10]
    while len(samples) < 60:
        for _ in range(draws.randrange(3) if len(asked) < 60 else 0):
            history = draws.choice(histories)
            prompt = history[: draws.randint(1, 70)] + [draws.randrange(5, 8) for _ in range(draws.choice([0, 1, 20]))]
            one = request(len(asked), prompt, draws.randint(1, 12), draws.choice([0.1, 1.0]))
            asked[one.id] = one
            sampler.add(one)
        if sampler.running and draws.random() < 0.1:
            victim = draws.choice(sampler.running).request.id
            samples[victim] = sampler.cancel(victim)
        for name, sample in sampler.step().items():
            samples[name] = sample
            histories.append([*asked[name].prompt, *sample.ids])
        assert sampler.cache.held <= 200
    for name, sample in samples.items():
        assert_exact(plain, asked[name], sample, tolerance=1e-3)


def test_a_prompt_longer_than_a_step_is_exact_in_either_precision(device):
    asked = [request(i, [*np.random.default_rng(0).integers(0, 400, 4500), i]) for i in range(3)]
    for dtype, tolerance in ((torch.float32, 1e-3), (torch.bfloat16, 0.25)):
        model = tiny_model().to(device)
        for parameter in model.parameters():  # as `from_pretrained` does, this leaves the rotary table in float32
            parameter.data = parameter.data.to(dtype)
        samples = drain(sampler_for(model), *asked)
        for one in asked:
            assert_exact(tiny_model().to(device), one, samples[one.id], tolerance=tolerance)


@pytest.mark.parametrize("length", [64, 65, 129])
def test_a_prompt_that_just_overflows_a_kernels_block_is_exact(length, device):
    """On an H200, torch 2.11 seemed to get the last of 64n + 1 queries wrong where heads shared their memory."""
    asked = request("a", range(length), 2)
    assert_exact(
        tiny_model().to(device), asked, drain(sampler_for(tiny_model().to(device)), asked)["a"], tolerance=1e-3
    )


def test_a_shared_prefix_is_computed_once_and_survives_between_turns():
    sampler, prompt = sampler_for(), list(range(300))
    samples = drain(sampler, *(request(i, prompt, 4) for i in range(16)))
    assert sampler.computed_tokens <= 300 + 16 * 3
    assert len({tuple(sample.ids) for sample in samples.values()}) > 8
    before = sampler.computed_tokens
    drain(sampler, request("next", [*prompt, *samples["0"].ids, 1, 2], 1))
    assert sampler.computed_tokens - before == 3


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_new_weights_in_mid_reply_give_one_whole_reply_of_two_versions(kind):
    sampler, new, asked = sampler_for(tiny_model(kind)), tiny_model(kind, seed=1), request("a", range(30), 20)
    sampler.add(asked)
    for _ in range(5):
        sampler.step()
    sampler.load(1, dict(new.named_parameters()))
    sample = drain(sampler)["a"]
    assert sample.versions.tolist() == [0] * 5 + [1] * 15
    assert_exact(tiny_model(kind), asked, sample, slice(5))
    assert_exact(new, asked, sample, slice(5, None))
    later = request("b", range(40))
    assert_exact(new, later, drain(sampler, later)["b"])


def test_a_renamed_tensor_is_an_error_and_changes_nothing():
    sampler, weights = sampler_for(), dict(tiny_model(seed=1).named_parameters())
    weights["model.norm.scale"] = weights.pop("model.norm.weight")
    with pytest.raises(Failure, match=r"model\.norm"):
        sampler.load(1, weights)
    asked = request("a", range(9))
    sample = drain(sampler, asked)["a"]
    assert set(sample.versions) == {0}
    assert_exact(tiny_model(), asked, sample)


def test_sampler_and_learner_apply_the_temperature_and_nothing_else():
    model = tiny_model()
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=2.0)
    policy = Policy(model, 64)
    fixed = torch.tensor([2.0, 0.0] + [-1e4] * 418)
    policy.head = lambda hidden: fixed.expand(len(hidden), -1)
    samples = drain(Sampler(policy, 4096), *(request(i, [5], 1, temperature=0.5) for i in range(3000))).values()
    assert {int(s.ids[0]): round(float(s.logprobs[0]), 3) for s in samples} == {0: -0.018, 1: -4.018}
    assert np.mean([sample.ids[0] for sample in samples]) == pytest.approx(0.018, abs=0.008)
    pack = only_pack([rollout(1, add_call([], [5], [0]))], keep_flat=True)
    assert float(Logprobs(policy.head, 0.5, 9)(torch.zeros(1, 1), pack, np.arange(1), 0, False)) == pytest.approx(
        -0.018, abs=2e-4
    )


def test_a_mixtures_routes_come_with_the_reply_and_give_the_learner_the_same_logprobs(device):
    asked = request("a", range(5, 25), routes_from=3)
    sample = drain(sampler_for(tiny_model("qwen3_moe").to(device)), asked)["a"]
    assert sample.routes.shape == (20 + 8 - 1 - 3, 2, 2)
    learner, scored = trainer_for("qwen3_moe", device=device).policy, (asked.prompt, sample.ids, sample.logprobs)
    assert (
        sampler_gap(learner, *scored, sample.routes)
        < 1e-5
        < 1e-3
        < sampler_gap(learner, *scored, (sample.routes + 1) % 4)
    )


def test_under_lora_the_engine_uses_the_learners_base_and_takes_only_adapters(tmp_path, device):
    trainer = trainer_for(device=device, lora_rank=4)
    base = trainer.frozen_weights()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("proxy.embedded.engine.choose_device", lambda: device)
        sampler = EmbeddedEngine.load(ModelFolder(save_tiny_model(tmp_path), 512, "float32"), 512, 4, base).sampler
    assert sampler.policy.head.weight.data_ptr() == base["lm_head.weight"].data_ptr()
    trainer.update(batch_for(trainer, random_rollouts(np.random.default_rng(0))), 1e-2)
    assert all("lora_" in name for name in trainer.weights())
    sampler.load(1, trainer.weights())
    asked = request("a", range(9))
    sample = drain(sampler, asked)["a"]
    assert sampler_gap(trainer.policy, asked.prompt, sample.ids, sample.logprobs, None) < 1e-4
    assert sampler_gap(trainer_for(device=device).policy, asked.prompt, sample.ids, sample.logprobs, None) > 1e-2


def test_end_tokens_and_stop_strings_end_a_reply():
    ids = drain(sampler_for(), request("a", [5], 20))["a"].ids.tolist()
    ended = drain(sampler_for(), request("a", [5], 20, end_ids=(ids[3],)))["a"]
    stopped = drain(sampler_for(), request("a", [5], 20, stop=(f"{ids[4]}><{ids[5]}",)))["a"]
    assert (ended.finish, ended.ids.tolist()) == ("end", ids[:4])
    assert (stopped.finish, stopped.ids.tolist()) == ("stop", ids[:6])


async def test_a_cancelled_request_returns_what_it_had_and_its_neighbour_goes_on():
    engine = EmbeddedEngine(sampler_for())
    long, short = (asyncio.create_task(engine.sample(request(n, [5], n))) for n in (4000, 50))
    assert len((await short).ids) == 50
    await engine.cancel("4000")
    assert (await long).finish == "cancelled"
    assert not engine.sampler.running


async def test_a_failed_step_is_its_callers_fault_and_the_engine_goes_on():
    engine = EmbeddedEngine(sampler_for(tiny_model()))
    with pytest.raises(IndexError):
        await engine.sample(request("bad", [1, 2, 99999]))
    asked = request("good", [1, 2, 3])
    assert_exact(tiny_model(), asked, await engine.sample(asked))


def test_after_new_weights_the_cache_uses_the_same_slots_again():
    cache = PrefixCache(1000)
    held = cache.extend(as_tokens([]), [1, 2, 3])
    for version in range(20):
        cache.release(path := cache.extend(as_tokens([]), [version + 10] * 30))
        cache.forget()
        assert path.max() < 33 and not cache.computed.any()
    assert cache.find(as_tokens([1, 2, 3])).tolist() == held.tolist()


def test_a_draw_inverts_the_whole_distribution_and_never_takes_a_token_that_is_ruled_out():
    torch.manual_seed(0)
    numbers = [0.0, 1 - 2**-53, *np.random.default_rng(0).random(500)]
    logits = (3 * torch.randn(len(numbers), 1000)).masked_fill(torch.rand(len(numbers), 1000) < 0.5, -torch.inf)
    logits[:, :130] = logits[:, 890:] = -torch.inf
    asked = [
        SimpleNamespace(request=request(0, [1]), draws=SimpleNamespace(random=float(n).__float__)) for n in numbers
    ]
    tokens, logprobs = _draw(logits, asked)
    shares = logits.double().softmax(-1).numpy()
    for row, token, logprob, number in zip(shares, tokens, logprobs, numbers, strict=True):
        assert row[:token].sum() - 1e-6 <= number <= row[: token + 1].sum() + 1e-6
        assert row[token] > 0 and logprob == pytest.approx(np.log(row[token]), abs=1e-4)
    logits[0] = torch.nan
    assert _draw(logits, asked)[0][1:] == tokens[1:]

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models import save_tiny_model, tiny_model
from trees import attention
from trees.attention import FlashBranches, forest_attention
from trees.errors import BadInput
from trees.forest import merge
from trees.model_folder import ModelFolder
from trees.policy import Policy
from trees.records import as_tokens

DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
SPARSE_BLOCKS = {"index_topk_blocks": 2, "index_block_size": 8, "layer_types": ["indexed_attention"] * 2}


@pytest.mark.parametrize(
    ("kind", "overrides", "cause"),
    [
        ("gemma2", {"sliding_window": 4096}, "caps its logits"),
        ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": 1000.0}, "changes its logits"),
        ("granite", {"logits_scaling": 8.0}, "changes its logits"),
        ("llama", {"rope_parameters": DYNAMIC}, "positions"),
        ("gemma3_text", {"rope_parameters": {"full_attention": DYNAMIC, "sliding_attention": DYNAMIC}}, "positions"),
        ("doge", {"keep_window_size": 16}, "Set context_length to 16 or less"),
        ("deepseek_v32", {"index_topk": 16, "num_key_value_heads": 4}, "Set context_length to 16 or less"),
        ("minimax_m3_vl_text", SPARSE_BLOCKS, "Set context_length to 16 or less"),
        ("cpmant", {"dim_head": 16, "dim_ff": 32}, "see later ones"),
        ("electra", {"embedding_size": 24, "is_decoder": True}, "before the head"),
    ],
)
def test_a_model_that_would_not_be_exact_is_refused(kind, overrides, cause):
    with pytest.raises(BadInput, match=cause):
        Policy(tiny_model(kind, **overrides), 1024)


@pytest.mark.parametrize(
    ("kind", "overrides", "on_trees"),
    [
        ("mistral", {}, True),
        ("gemma3_text", {}, True),
        ("qwen3_5_text", {}, False),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),
        ("llama", {"head_dim": 512}, False),
        ("doge", {}, False),  # it makes a mask of its own
        ("nemotron", {}, False),  # it passes no arguments down to attention
        ("llama4_text", {"intermediate_size_mlp": 96, "num_local_experts": 2}, False),
    ],
)
def test_what_trees_cannot_hold_runs_path_by_path(kind, overrides, on_trees):
    assert Policy(tiny_model(kind, **overrides), 1024).on_trees == on_trees


def test_missing_weights_are_refused_and_not_made_up(tmp_path):
    file = save_tiny_model(tmp_path) / "model.safetensors"
    save_file({name: w.clone() for name, w in load_file(file).items() if "1.mlp.up" not in name}, file)
    with pytest.raises(BadInput, match=r"no weights for model\.layers\.1\.mlp\.up_proj"):
        Policy.load(ModelFolder(tmp_path, 64), torch.device("cpu"), torch.float32)


def as_the_kernel_would(
    query, key, value, query_bounds, key_bounds, most_queries, most_keys, *, scale, window_size, **_
):
    """What flash attention demands of its inputs, and its mask, which is aligned bottom-right."""
    assert query.shape[-1] == key.shape[-1] == value.shape[-1] and query.shape[-1] % 8 == 0
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    assert (most_queries, most_keys) == (query_bounds.diff().max(), key_bounds.diff().max())
    outputs, (left, right) = [], window_size
    pieces = zip((query, key, value), (query_bounds, key_bounds, key_bounds), strict=True)
    for q, k, v in zip(*(x.transpose(0, 1).split(bounds.diff().tolist(), 1) for x, bounds in pieces), strict=True):
        ahead = torch.arange(k.shape[1]) - torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None]
        mask = (ahead <= right) & ((ahead >= -left) | (left < 0))
        outputs.append(torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True))
    return torch.cat(outputs, 1).transpose(0, 1)


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize(("key_size", "value_size"), [(16, 16), (24, 16), (12, 12)])
def test_branches_are_handed_to_the_flash_kernel_as_it_takes_them(monkeypatch, window, key_size, value_size):
    monkeypatch.setattr(attention, "varlen_attn", as_the_kernel_would)
    forest, _ = merge(list(map(as_tokens, ([1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 7], [1, 8, 9]))))
    states, cpu = (
        [torch.randn(9, *shape) for shape in ((4, key_size), (2, key_size), (2, value_size))],
        torch.device("cpu"),
    )
    flash = FlashBranches([(stop - start, forest.reach(start, stop)) for start, stop in ((0, 6), (6, 7), (7, 9))], cpu)
    masked = forest_attention(forest, cpu, torch.float32)
    torch.testing.assert_close(flash(0, *states, None, window), masked(0, *states, None, window))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
def test_the_flash_kernel_agrees_with_masked_attention_forward_and_backward(seed):
    draws, device = np.random.default_rng(seed), torch.device("cuda")
    sequences = [draws.integers(0, 9, 700)]
    for _ in range(12):
        stem = sequences[draws.integers(len(sequences))]
        sequences.append(
            np.concatenate([stem[: draws.integers(len(stem))], draws.integers(0, 9, draws.integers(1, 500))])
        )
    forest, _ = merge(list(map(as_tokens, sequences)))
    inputs = [torch.randn(len(forest.tokens), heads, 64, device=device).bfloat16() for heads in (8, 2, 2, 8)]

    def run(dtype):
        *states, upstream = (x.to(dtype).requires_grad_() for x in map(torch.clone, inputs))
        output = forest_attention(forest, device, dtype)(0, *states, 0.2, [None, 100][seed % 2])
        return [output, *torch.autograd.grad(output, states, upstream)]

    assert isinstance(forest_attention(forest, device, torch.bfloat16), FlashBranches)
    for flash, masked in zip(run(torch.bfloat16), run(torch.float32), strict=True):
        assert (flash.float() - masked).norm() < 0.02 * masked.norm()

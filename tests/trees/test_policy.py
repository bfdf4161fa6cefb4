import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models import save_tiny_model, tiny_model
from trees.attention import FlashBranches, forest_attention
from trees.errors import BadInput
from trees.forest import merge
from trees.model_folder import ModelFolder
from trees.policy import Policy
from trees.records import as_tokens


@pytest.mark.parametrize(
    ("kind", "overrides", "cause"),
    [
        ("gemma2", {"sliding_window": 4096}, "caps its logits"),
        ("granite", {"logits_scaling": 8.0}, "changes its logits"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "positions"),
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
    ],
)
def test_recurrent_and_convolution_layers_run_path_by_path(kind, overrides, on_trees):
    assert Policy(tiny_model(kind, **overrides), 1024).on_trees == on_trees


def test_missing_weights_are_refused_and_not_made_up(tmp_path):
    file = save_tiny_model(tmp_path) / "model.safetensors"
    save_file({name: w.clone() for name, w in load_file(file).items() if "1.mlp.up" not in name}, file)
    with pytest.raises(BadInput, match=r"no weights for model\.layers\.1\.mlp\.up_proj"):
        Policy.load(ModelFolder(tmp_path, 64), torch.device("cpu"), torch.float32)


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

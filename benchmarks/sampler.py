"""The embedded engine against the best batched generation of `transformers`.

32 samples of exactly 24 tokens from one prompt, with an empty cache. The baseline is the fastest
of `generate` and `generate_batch`, each in float32 and in bfloat16 where the hardware has it.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig, LlamaConfig

from benchmarks.report import MODEL, options, report
from proxy.embedded.sampler import Sampler
from proxy.engine import SampleRequest
from trees.policy import Policy, choose_device, choose_dtype
from trees.records import Tokens

SAMPLES, NEW_TOKENS = 32, 24
SETTINGS: dict[str, Any] = {"do_sample": True, "top_k": 0, "max_new_tokens": NEW_TOKENS, "pad_token_id": 0}


def ours(policy: Policy, prompt: Tokens) -> int:
    sampler = Sampler(policy, 4096)
    for i in range(SAMPLES):
        sampler.add(SampleRequest(str(i), prompt, NEW_TOKENS, 1.0, seed=i))
    tokens = 0
    while sampler.waiting or sampler.running:
        tokens += sum(len(sample.ids) for sample in sampler.step().values())
    return tokens


def generate(model: Any, prompt: Tokens) -> int:
    ids = torch.tensor(prompt, dtype=torch.long, device=model.device).repeat(SAMPLES, 1)
    return model.generate(ids, attention_mask=torch.ones_like(ids), **SETTINGS)[:, len(prompt) :].numel()


def generate_batch(model: Any, prompt: Tokens) -> int:
    paging = ContinuousBatchingConfig(page_size=32, num_blocks=1024, max_batch_tokens=512)
    results = model.generate_batch(
        [prompt.tolist()] * SAMPLES, GenerationConfig(eos_token_id=-1, **SETTINGS), paging, progress_bar=False
    )
    return sum(len(result.generated_tokens) for result in results.values())


def seconds(run: Callable[[Tokens], int], prompt: Tokens, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        tokens = run(prompt)
        times.append(time.perf_counter() - started)
        assert tokens == SAMPLES * NEW_TOKENS
    return min(times)


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--random", action="store_true", help="random weights of the same shape: no download")
    arguments = parser.parse_args()
    device = choose_device()
    best_dtype = choose_dtype("auto", device)

    def load(dtype: torch.dtype) -> Any:
        model: Any
        if arguments.random:
            shape: Any = {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
            config = LlamaConfig(vocab_size=49152, hidden_size=576, intermediate_size=1536, **shape)
            model = AutoModelForCausalLM.from_config(config, dtype=dtype)
        else:
            model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
        model.generation_config.eos_token_id = None
        return model.to(device).eval()

    engine = partial(ours, Policy(load(best_dtype), 2048))
    baselines = {
        f"transformers {method.__name__}, {str(dtype).removeprefix('torch.')}": partial(method, load(dtype))
        for dtype in {torch.float32, best_dtype}
        for method in (generate, generate_batch)
    }
    for length in (64, 512):
        prompt = np.random.default_rng(length).integers(100, 40000, length, np.int32)
        trials = {name: seconds(run, prompt, 1) for name, run in baselines.items()}
        best = min(trials, key=trials.__getitem__)
        theirs = min(trials[best], seconds(baselines[best], prompt, 2))
        tried = {name: round(took, 2) for name, took in trials.items()}
        report(arguments.json, f"{length}-token prefix", best, theirs, seconds(engine, prompt, 3), tried=tried)


if __name__ == "__main__":
    main()

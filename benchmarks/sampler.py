"""The embedded engine against the best batched generation of `transformers`.

Samples of a fixed length from one prompt, with an empty cache. The baseline is the fastest of `generate` and
`generate_batch`. On a CPU, the model is SmolLM2-135M, and the baselines run in float32 too. On a GPU, it has
random weights in the shape of Qwen3-4B.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig, Qwen3Config

from benchmarks.report import MODEL, options, report
from proxy.embedded.sampler import Sampler
from proxy.engine import SampleRequest
from trees.policy import Policy, choose_device, choose_dtype
from trees.records import Tokens

ON_GPU = choose_device().type == "cuda"
SAMPLES, NEW_TOKENS, PROMPTS = (64, 128, (256, 2048)) if ON_GPU else (32, 24, (64, 512))
SETTINGS: dict[str, Any] = {"do_sample": True, "top_k": 0, "max_new_tokens": NEW_TOKENS, "pad_token_id": 0}


def load(dtype: torch.dtype) -> Any:
    model: Any
    if ON_GPU:
        shape: Any = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_key_value_heads": 8}
        with torch.device("cuda"):
            model = AutoModelForCausalLM.from_config(Qwen3Config(tie_word_embeddings=True, **shape), dtype=dtype)
    else:
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    model.generation_config.eos_token_id = None
    return model.eval()


def ours(sampler: Sampler, prompt: Tokens) -> int:
    sampler.cache.forget()
    for i in range(SAMPLES):
        sampler.add(SampleRequest(str(i), prompt, NEW_TOKENS, 1.0, seed=i))
    tokens = 0
    while sampler.waiting or sampler.running:
        tokens += sum(len(sample.ids) for sample in sampler.step().values())
    return tokens


def generate(model: Any, prompt: Tokens, **more: Any) -> int:
    ids = torch.tensor(prompt, dtype=torch.long, device=model.device).repeat(SAMPLES, 1)
    return model.generate(ids, attention_mask=torch.ones_like(ids), **SETTINGS, **more)[:, len(prompt) :].cpu().numel()


def generate_batch(model: Any, prompt: Tokens) -> int:
    paging = ContinuousBatchingConfig(page_size=32, num_blocks=1024, max_batch_tokens=2048 if ON_GPU else 512)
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
    parser.add_argument("--compiled", action="store_true", help="on a GPU, try a compiled `generate` too. It is slow")
    arguments, best_dtype = parser.parse_args(), choose_dtype("auto", choose_device())
    engine = partial(ours, Sampler(Policy(load(best_dtype), 4096), 16384))
    baselines: dict[str, Callable[[Tokens], int]] = {
        f"transformers {method.__name__}, {str(dtype).removeprefix('torch.')}": partial(method, load(dtype))
        for dtype in ({best_dtype} if ON_GPU else {torch.float32, best_dtype})
        for method in (generate, generate_batch)
    }
    if arguments.compiled:  # a static cache makes it compile its steps into CUDA graphs
        baselines["transformers generate, compiled"] = partial(
            generate, load(best_dtype), cache_implementation="static"
        )
    for length in PROMPTS:
        prompt = np.random.default_rng(length).integers(100, 40000, length, np.int32)
        trials = {name: seconds(run, prompt, 1 + ON_GPU) for name, run in baselines.items()}  # a GPU must warm up
        best = min(trials, key=trials.__getitem__)
        theirs = min(trials[best], seconds(baselines[best], prompt, 2 - ON_GPU))
        tried = {name: round(took, 2) for name, took in trials.items()}
        report(arguments.json, f"{length}-token prefix", best, theirs, seconds(engine, prompt, 3), tried=tried)


if __name__ == "__main__":
    main()

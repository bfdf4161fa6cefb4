"""Calls and rollouts written by hand, or at random."""

import numpy as np

from learner.batch import Recipe, build_batch
from trees.messages import Message
from trees.records import Call, Rollout, as_tokens, common_length, tokens_of


def add_call(calls, prompt, output, parent=None, system="main", tools="bash", logprobs=None, version=0, dropped=None):
    base = parent if parent is not None else len(calls) - 1 if calls else None
    prompt = as_tokens(prompt)
    shared = 0 if base is None else common_length(tokens_of(calls, base), prompt)
    logprobs = np.array([-1.0] * len(output) if logprobs is None else logprobs, np.float32)
    sampled = as_tokens(output), logprobs, as_tokens([version] * len(output)), Message("assistant")
    calls.append(Call(base, shared, prompt[shared:], 0, (), *sampled, parent, str(prompt), system, tools, dropped))
    return calls


def rollout(reward, calls=(), group="g", name="r", **fields):
    outcome = "fault" if reward is None else "completed"
    return Rollout(name, "task", "harness", group, "train", 1, outcome, reward, tuple(calls), **fields)


def only_pack(rollouts, keep_flat=False):
    (batch,), _ = build_batch(rollouts, 1, Recipe(keep_flat=keep_flat))
    (pack,) = batch.packs
    return pack


def random_calls(draws, preamble, scale=6):
    """A conversation that goes on, forks and starts afresh. With so few token values, siblings often agree."""

    def some(least):
        return draws.integers(5, 8, draws.integers(least, scale)).tolist()

    calls = []
    for _ in range(draws.integers(1, 6)):
        parent = int(draws.integers(len(calls))) if calls and draws.random() < 0.8 else None
        history = preamble if parent is None else tokens_of(calls, parent).tolist()
        if draws.random() < 0.25:
            history = history[: draws.integers(1, len(history) + 1)]
        output = some(1)
        dropped = "side_call" if draws.random() < 0.15 else None
        add_call(calls, history + some(0), output, parent, logprobs=-draws.uniform(4, 8, len(output)), dropped=dropped)
    return calls


def random_rollouts(draws, scale=6):
    preambles = [draws.integers(5, 60, draws.integers(1, 4 * scale)).tolist() for _ in range(2)]
    return [
        rollout(draws.random(), random_calls(draws, preambles[draws.integers(2)], scale), f"g{i % 2}", f"r{i}")
        for i in range(draws.integers(4, 9))
    ]

"""The embedded judge on 20 items of one 2,000-token transcript, against judging each item by itself.

The baseline is plain `transformers`: one forward pass an item, with logits at the last position only.
"""

import asyncio
import random
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.report import MODEL, options, report
from campaign.models import fetch_model
from grading.judge import QUESTIONING, Judge, shortened
from grading.local import LocalModel
from grading.models import as_data
from proxy.embedded.engine import EmbeddedEngine
from proxy.rendering.load import load_renderer
from trees.messages import Message, ToolCall

CITIES = ("Oslo", "Lima", "Rome", "Cairo", "Paris", "Tokyo", "Quito", "Delhi", "Accra", "Hanoi")


def turn(draws: random.Random) -> list[Message]:
    city, price = draws.choice(CITIES[:5]), draws.randint(40, 400)
    return [
        Message("user", f"What does a night in {city} cost?"),
        Message("assistant", tool_calls=(ToolCall("", "search", f'{{"city": "{city}"}}'),)),
        Message("tool", f"A room is free, at {price} euros."),
        Message("assistant", f"A night in {city} costs {price} euros."),
    ]


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--dtype", choices=["auto", "float32"], default="auto")
    arguments = parser.parse_args()
    folder = fetch_model(MODEL, precision=arguments.dtype)
    renderer, engine = load_renderer(folder), EmbeddedEngine.load(folder)
    draws, transcript = random.Random(0), list[Message]()
    while len(renderer.render(as_data(QUESTIONING, shortened(transcript)), []).ids) < arguments.tokens:
        transcript += turn(draws)
    forms = "Did the agent look for a room in {}? Answer Yes or No.", "Is it false that the user named {}? Yes or No?"
    questions = [form.format(city) for form in forms for city in CITIES]
    model, policy = LocalModel(renderer, engine, folder.context_length), engine.sampler.policy
    plain: Any = AutoModelForCausalLM.from_pretrained(folder.path, dtype=policy.model.dtype)
    words = [int(renderer.vocabulary.encode(word)[0]) for word in ("Yes", "No")]

    @torch.inference_mode()
    def by_itself(question: str) -> float:
        ids = renderer.render(as_data(QUESTIONING, shortened(transcript), question), []).ids
        logits = plain(torch.tensor(ids, device=policy.device).long()[None], logits_to_keep=1, use_cache=False).logits
        return logits[0, -1, words].float().softmax(0)[0].item()

    async def together() -> tuple[list[bool], float, list[float]]:
        await Judge(model).answers([Message("user", "Warm up.")], questions[:1])
        started = time.perf_counter()
        verdicts, seconds = await Judge(model).answers(transcript, questions), time.perf_counter() - started
        asked = (model.chance_of_yes(as_data(QUESTIONING, shortened(transcript), one)) for one in questions)
        return verdicts, seconds, await asyncio.gather(*asked)

    verdicts, seconds, chances = asyncio.run(together())
    plain.to(policy.device)
    by_itself("Warm up.")
    started = time.perf_counter()
    expected = list(map(by_itself, questions))
    theirs = time.perf_counter() - started
    details = {
        "same_verdicts": sum(ours == (chance > 0.5) for ours, chance in zip(verdicts, expected, strict=True)),
        "yes": sum(verdicts),
        "largest_gap_in_probability": round(max(abs(a - b) for a, b in zip(chances, expected, strict=True)), 4),
    }
    report(arguments.json, f"20 items, {arguments.tokens} tokens", "each item by itself", theirs, seconds, **details)


if __name__ == "__main__":
    main()

"""`arborl export`: every rollout as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import orjson

from campaign.ledger import Ledger
from trees.filters import drop_all
from trees.messages import Message
from trees.records import Rollout, messages_of, tokens_of


def settled(ledger: Ledger, rollout_ids: Sequence[str]) -> Iterator[tuple[Rollout, int | None]]:
    """Each rollout as its update left it, and that update: None if no batch has taken it."""
    made, update = ledger.step(), None
    for rollout in map(ledger.rollout, rollout_ids):
        if rollout.split == "eval":
            yield rollout, rollout.step
        elif rollout.step > made or rollout.reward is None:
            yield rollout, None
        else:
            update = update if update and update.step == rollout.step else ledger.update(rollout.step)
            reason = update.counts.dropped_rollouts.get(rollout.id)
            taken = rollout.step if rollout.id in update.rollouts else None  # a resume may have run it again
            yield replace(rollout, calls=drop_all(rollout.calls, reason)) if reason else rollout, taken


def export(ledger: Ledger) -> Iterator[bytes]:
    ledger.run()
    for rollout, step in settled(ledger, ledger.rollout_ids()):
        calls = [_call(rollout, index) for index in range(len(rollout.calls))]
        images = {image for call in rollout.calls for message in call.new_messages for image in message.images}
        fields = {"step": step, "calls": calls, "images": dict(sorted((i.digest, i.as_url()) for i in images))}
        yield orjson.dumps(vars(rollout) | fields, option=orjson.OPT_SERIALIZE_NUMPY) + b"\n"


def _call(rollout: Rollout, index: int) -> dict[str, Any]:
    call = rollout.calls[index]
    return {
        "prompt_ids": tokens_of(rollout.calls, index)[: call.prompt_length],
        "output_ids": call.output_ids.tolist(),
        "logprobs": call.logprobs.tolist(),
        "versions": call.versions.tolist(),
        "dropped": call.dropped,
        "parent": call.parent,
        "turn": call.turn,
        "withheld": call.withheld or None,
        "messages": [_message(message) for message in messages_of(rollout.calls, index)],
    }


def _message(message: Message) -> dict[str, Any]:
    """Every call repeats its whole conversation, so it names each image by its digest."""
    parts = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p.digest}
        for p in message.parts()
    ]
    return replace(message, images=(), image_offsets=()).as_openai() | ({"content": parts} if message.images else {})

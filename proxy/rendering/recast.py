"""Recorded calls in this model's own tokens, for a warm start on what another model said."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from proxy.rendering.renderer import Renderer
from trees.errors import BadInput
from trees.records import Call, as_tokens, common_length, images_of, messages_of, tokens_of, tools_of
from trees.shown import shared_length

TOO_LONG = "too_long"


def recast(calls: Sequence[Call], renderer: Renderer, context_length: int) -> tuple[Call, ...]:
    """If the first prompt renders to the ids that were recorded, the tokens are ours already, and are kept.

    That says nothing of later images, whose tokens depend on `image_pixels` too. So those rollouts are always rendered.
    """
    has_images = any(message.images for call in calls for message in call.new_messages)
    if has_images and not renderer.sees:
        raise BadInput("warm_start: its rollouts have images, and this model reads only text")
    first = renderer.render(messages_of(calls, 0)[:-1], tools_of(calls, 0)).ids
    if has_images or not np.array_equal(first, tokens_of(calls, 0)[: calls[0].prompt_length]):
        calls = _rendered(calls, renderer)
    return tuple(replace(c, dropped=c.dropped or TOO_LONG) if c.length > context_length else c for c in calls)


def _rendered(calls: Sequence[Call], renderer: Renderer) -> list[Call]:
    rendered: list[Call] = []
    for index, call in enumerate(calls):
        messages, tools = messages_of(calls, index), tools_of(calls, index)
        whole = renderer.transcribe(messages, tools)
        prompt = renderer.render(messages[:-1], tools)
        start = common_length(prompt.ids, whole)
        ends = np.flatnonzero(np.isin(whole[start:], renderer.end_ids))
        output = whole[start : start + ends[-1] + 1 if len(ends) else None]
        shared = 0
        if call.base is not None:
            base = tokens_of(rendered, call.base), images_of(rendered, call.base)
            shared = min(shared_length(*base, prompt.ids, prompt.images), start)
        images = tuple(shown for shown in prompt.images if shown.places[0] >= shared)
        sampled = {"logprobs": np.zeros(len(output), np.float32), "versions": as_tokens([0] * len(output))}
        tokens = {"new_tokens": whole[shared:start], "output_ids": output, "new_images": images}
        rendered.append(replace(call, shared_tokens=shared, allowed=None, routes=None, **tokens, **sampled))  # type: ignore[arg-type]
    return rendered

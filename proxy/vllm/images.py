"""Images for vLLM's token-in route. It takes their files, and a prompt with one placeholder for each to expand."""

from functools import lru_cache
from typing import TYPE_CHECKING, Any

from proxy.engine import SampleRequest
from trees.errors import Failure

if TYPE_CHECKING:
    from trees.vision.lenses import Lens


def image_fields(request: SampleRequest, lens: "Lens", tokenizer: Any) -> dict[str, Any]:
    """The server is asked for the prompt that it made, so that the client can hold it against ours."""
    ids, placeholder = request.prompt.tolist(), tokenizer.convert_ids_to_tokens(lens.token)
    for shown in reversed(request.images):
        own = _encoded(tokenizer, lens.text(shown.picture, placeholder))
        start = int(shown.places[0]) - own.index(lens.token)
        ids[start : start + len(own)] = [lens.token]
    options, *others = (lens.options(shown.picture) for shown in request.images)
    if any(other != options for other in others):
        raise Failure("vLLM cuts all the images of a request into as many tiles. Send them at one size")
    return {
        "token_ids": ids,
        "content_parts": [{"type": "image_url", "url": shown.picture.as_url()} for shown in request.images],
        "mm_processor_kwargs": options,
        "return_token_ids": True,
    }


@lru_cache(64)
def _encoded(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False)

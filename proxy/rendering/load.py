"""Choose the renderer for a model."""

import json

from renderers.base import MODEL_RENDERER_MAP
from transformers import AutoTokenizer

from proxy.rendering.known import KnownRenderer
from proxy.rendering.renderer import Renderer
from proxy.rendering.template import TemplateRenderer
from proxy.rendering.vocabulary import Vocabulary
from trees.errors import BadInput
from trees.model_folder import ModelFolder
from trees.storage import is_there
from trees.vision.lenses import load_lens


def load_renderer(model: ModelFolder) -> Renderer:
    try:
        vocabulary = Vocabulary(AutoTokenizer.from_pretrained(model.path))
    except (OSError, ValueError) as error:
        raise BadInput(f"model: {model.path} has no tokenizer that loads: {error}") from error
    lens = load_lens(model)
    if model.name in MODEL_RENDERER_MAP and not lens:
        return KnownRenderer(vocabulary, model.name)
    generation = model.path / "generation_config.json"
    declared = json.loads(generation.read_bytes()).get("eos_token_id") if is_there(generation) else None
    ids = [vocabulary.tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
    return TemplateRenderer(vocabulary, [token_id for token_id in ids if token_id is not None], lens)
